"""Tests of run merging, LaTeX compilation and the HTML report in a browser."""

import json
import re
import shutil
import subprocess
from html import unescape as unescape_html

import pytest
from conftest import invoke_cli
from hypothesis import given
from hypothesis import strategies as st

from bench.core.csv_escaping import escape_cell, unescape_cell
from bench.report import render_report
from bench.report.bibtex import format_bibtex
from bench.results.merging import merge_runs

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
SPECIAL_CHARACTERS = "</pre></script><img src=x onerror=document.title='run'> \\input{x} $#&_^~% é 猫"


@pytest.fixture
def special_character_run(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin(f"""
        class MarkupDetector(bench.Detector):
            name, paper = "a_b", {SPECIAL_CHARACTERS!r}
            def fit(self, context):
                raise bench.Skip({SPECIAL_CHARACTERS!r})
            def score(self, images, classifier):
                return images
    """)
    return warm_cache_environment.run(
        plugins=[plugin], detectors=["a_b", "random", "kd", "max-softmax"], attacks=["cw-lc", "adaptive"]
    )


def test_merged_runs_match_single_run(warm_cache_environment):
    partial_runs = {
        name: warm_cache_environment.run(detectors=names)
        for name, names in {"a": ["random", "kd"], "b": ["kd", "ada"]}.items()
    }
    merged_run, single_run = (
        merge_runs(partial_runs),
        warm_cache_environment.run(detectors=["random", "kd", "ada"]),
    )
    assert merged_run.record["ranking"] == single_run.record["ranking"]
    assert (
        render_report(merged_run, "markdown").partition("## Cost")[0]
        == render_report(single_run, "markdown").partition("## Cost")[0]
    )


@pytest.mark.parametrize(
    ("overrides", "setting"),
    [
        ({"images": 40}, "number of sources"),
        ({"seed": 1}, "seed"),
        ({"rounded": False}, "--float"),
        ({"model": "resnet18"}, "classifier"),
        ({"attacks": ["pgd"]}, "attacks"),
        ({"settings": {"attack.cw-lc.steps": 6}}, "options of attack cw-lc"),
        ({"settings": {"detector.kd.bandwidth": 1}}, "options of detector kd"),
    ],
)
def test_merge_rejects_different_protocols(warm_cache_environment, overrides, setting):
    warm_cache_environment.run(detectors=["kd"], out=warm_cache_environment.temporary_directory / "a")
    warm_cache_environment.run(
        detectors=["kd"], out=warm_cache_environment.temporary_directory / "b", **overrides
    )
    result = invoke_cli(
        "report",
        warm_cache_environment.temporary_directory / "a",
        warm_cache_environment.temporary_directory / "b",
    )
    assert (result.exit_code, f"differ in the {setting}" in result.stderr) == (2, True)


def test_report_marks_cached_durations(cold_cache_environment):
    first_run, cached_run = (cold_cache_environment.run(detectors=["kd"]) for _ in range(2))
    assert [run.record["seconds"]["detector"]["kd"]["cached"] for run in (first_run, cached_run)] == [
        [],
        ["fit", "image"],
    ]
    assert [len(re.findall(r"\d\\\*", render_report(run, "markdown"))) for run in (first_run, cached_run)] == [
        0,
        2,
    ]


@given(st.text("'=+-@ \t1.a", max_size=5))
def test_csv_escaping_round_trips_and_prevents_formulas(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not re.match(r"\s*[=@]", escape_cell(text))


def test_format_bibtex_parses_and_escapes_citation():
    entry = format_bibtex(["Xu, Evans and Qi (2018), A & B", ""])
    assert (
        entry == "@misc{xu2018,\n  author = {Xu and Evans and Qi},\n  year = {2018},\n  title = {A \\& B},\n}"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(special_character_run, tmp_path):
    body = render_report(special_character_run, "latex")
    (tmp_path / "t.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-1000:]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_html_report_sorts_tables_and_does_not_execute_user_text(special_character_run, tmp_path):
    click_script = """<script type="module">
        const table = document.querySelector("table"), orders = [];
        for (const _ of [1, 2]) {
            table.querySelectorAll("button")[3].click();
            orders.push([...table.tBodies[0].rows].map(row => row.cells[1].textContent.split(" ")[0]));
        }
        document.body.dataset.orders = JSON.stringify([document.title, ...orders]);
    </script></body>"""
    (tmp_path / "page.html").write_text(
        render_report(special_character_run, "html").replace("</body>", click_script)
    )
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
    ]
    page = subprocess.run(
        [BROWSER, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True
    ).stdout
    title, descending, ascending = json.loads(unescape_html(re.search(r'data-orders="(.*?)"', page)[1]))
    ranked_methods = [row["method"] for row in special_character_run.record["ranking"]]
    assert (title, descending, ascending) == (
        "evasion-bench: small",
        [*ranked_methods, "a_b"],
        [*ranked_methods[::-1], "a_b"],
    )
    assert all(
        heading in page
        for heading in ("ROC curves", "Score histograms", "Detection against cost", "Missed attacks")
    )
