"""Shared files hold no absolute paths."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import invoke_cli

import bench
from bench.results.path_redaction import PathRedactor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/a b/my plugin.py", line 3', 'File "my plugin.py", line 3'),
        ("in /home/Jane Doe/x/a.py or /srv/b.py, which", "in a.py or b.py, which"),
        ("/home/o'neil/a.py needs a/b or 4/255", "a.py needs a/b or 4/255"),
        ("/data/set exceeds 4/255", "set exceeds 4/255"),
        (r"open C:\Users\Jane Doe\a.npy: '\\\\host\\share\\b.npy'", "open a.npy: 'b.npy'"),
        ("--bank=/home/a/b.npy (file:///home/a/c.npy)", "--bank=b.npy (c.npy)"),
        (unchanged_text := "https://example.org/a/b </pre> [/b] a/b a / b '/' data/x/y.npz", unchanged_text),
    ],
)
def test_redact_text_keeps_file_names(text, expected):
    assert PathRedactor().redact_text(text) == expected


def test_run_directory_has_no_absolute_paths(warm_cache_environment, tmp_path):
    plugin = warm_cache_environment.write_plugin("""
        from pathlib import Path
        class FileDetector(bench.Detector):
            name = "reader"
            file: Path = bench.option(Path(__file__), "A file")
            def score(self, images, classifier):
                return images.flatten(1).mean(dim=1) * len(self.file.read_text())
        class FailingDetector(FileDetector):
            name = "failing"
            def fit(self, context):
                self.file.with_name("missing.npy").read_bytes()
    """)
    files = [tmp_path / name / "bank.txt" for name in ("first", "second")]
    for file in files:
        file.parent.mkdir()
        file.write_text(file.parent.name)
    run = warm_cache_environment.run(
        plugins=[plugin, warm_cache_environment.write_plugin("import absent_module", "broken.py")],
        detectors=["reader", "failing"],
        grid={"detector.reader.file": list(map(str, files))},
        out=(output_directory := tmp_path / "out"),
    )
    assert run.record == json.loads((output_directory / "run.json").read_text())
    assert [failure["method"] for failure in run.record["failures"]] == ["broken.py", "failing"]
    assert "'missing.npy'" in run.record["failures"][1]["traceback"]
    assert (run.record["suite"]["model"], run.record["suite"]["data"]) == ("model.py:net", "data.npz")
    assert list(run.curves.x) == ['file="bank.txt#1"', 'file="bank.txt#2"']
    for name in ("run.json", "report.html", "results.csv", "curves.csv"):
        text = (output_directory / name).read_text()
        assert tmp_path.parent.name not in text
        assert str(Path(bench.__file__).parent) not in text


@pytest.mark.parametrize("report_format", ["html", "markdown", "latex"])
def test_report_of_stored_run_has_no_absolute_paths(tmp_path, report_format):
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-0.3", tmp_path / "run")
    stored = json.loads((directory / "run.json").read_text())
    failure = {"method": "/home/private/mine.py", "reason": "cannot open /home/private/x.npy", "traceback": ""}
    stored["failures"] = [{"status": "failed", "kind": "plugin", **failure}]
    (directory / "run.json").write_text(json.dumps(stored))
    report = invoke_cli("report", directory, "--format", report_format).stdout
    assert "plugin mine.py failed: cannot open x.npy" in report
    assert "private" not in report
