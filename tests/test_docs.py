"""Executes the examples of the manual, and checks its links and its generated API reference."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import MODEL, invoke_cli, save_image_folder
from synthetic_data import make_dataset

import bench
from bench.config import suite

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
REDUCED_SUITE_OPTIONS = """
images = 40
attacks = ["cw-lc", "adaptive"]
set.model.resnet18 = { stride = 2, epochs = 2 }
set.attack.cw-lc.steps = 15
set.attack.pgd.steps = 5
set.attack.adaptive = { steps = 3, queries = 3, probes = 4 }
set.part = { noisy-net.epochs = 1, robust-net.epochs = 1, substitute-net.epochs = 0.2 }
"""


@pytest.fixture
def run_documentation_page(warm_cache_environment, monkeypatch):
    """Yield a function that runs a page's code blocks in order, with a reduced `leaderboard` suite."""
    suites = suite.list_built_in_suites()
    reduced_suite_path = warm_cache_environment.temporary_directory / "reduced.toml"
    reduced_suite_path.write_text(f'extends = "{suites["leaderboard"]}"{REDUCED_SUITE_OPTIONS}')
    monkeypatch.setattr(suite, "list_built_in_suites", lambda: suites | {"leaderboard": reduced_suite_path})
    monkeypatch.setenv("BENCH_CACHE", str(warm_cache_environment.cache))
    monkeypatch.chdir(warm_cache_environment.temporary_directory)
    monkeypatch.syspath_prepend(warm_cache_environment.temporary_directory)

    def run_code_blocks(page_name):
        blocks = re.findall(
            r"(?:`(\w+\.py)`:\n\n)?```(sh|python)\n(.*?)```",
            (DOCS_DIRECTORY / page_name).read_text(),
            re.DOTALL,
        )
        for file_name, language, source in blocks:
            if file_name:
                Path(file_name).write_text(source)
            elif language == "python":
                exec(source, {"bench": bench})
            for line in source.replace("\\\n", "").splitlines() if language == "sh" else []:
                command, _, stdout_path = line.partition(" > ")
                result = invoke_cli(*shlex.split(command)[1:])
                assert result.exit_code == 0, (line, result.output)
                if stdout_path:
                    Path(stdout_path).write_text(result.stdout)

    yield run_code_blocks
    sys.modules.pop("net", None)


def test_tutorial_commands_write_report_and_package(run_documentation_page):
    run_documentation_page("tutorial.md")
    assert all(
        name in Path("table.tex").read_text() for name in ("margin", "nearest-mean", "adaptive", "Grids")
    )
    assert Path("my-detector/pyproject.toml").exists()


def test_shipping_commands_export_guard_and_scan_images(run_documentation_page, warm_cache_environment):
    save_image_folder(Path("images/train"), *make_dataset(200, 0), "abc")
    save_image_folder(Path("images/test"), *make_dataset(520, 1), "abc")
    save_image_folder(Path("incoming"), *make_dataset(120, 2), "xyz")
    save_image_folder(Path("verified"), *make_dataset(120, 3), "xyz")
    Path("net.py").write_text(MODEL)
    Path("net.safetensors").write_bytes(
        (warm_cache_environment.input_directory / "weights.safetensors").read_bytes()
    )
    run_documentation_page("shipping.md")
    scan_results = pd.read_csv("scan.csv")
    assert len(scan_results) == 120
    assert scan_results.flag.mean() < 0.1
    assert (scan_results["class"].map({"a": "x", "b": "y", "c": "z"}) == scan_results.file.str[0]).mean() > 0.8


def test_plugin_guide_examples_run(run_documentation_page):
    run_documentation_page("plugins.md")
    results = pd.read_csv("runs/reduced/results.csv")
    assert results.query("method == 'one-step' and metric == 'success'").value.item() > 0


def list_anchors(page_path):
    """Return the fragment identifiers of the headings in the Markdown file `page_path`."""
    headings = re.findall(r"^#+ (.+)", page_path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken_links = []
    for page_path in [*DOCS_DIRECTORY.glob("*.md"), *DOCS_DIRECTORY.parent.glob("*.md")]:
        links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page_path.read_text(encoding="utf-8"))
        for file_name, anchor in links:
            target_path = page_path.parent / file_name if file_name else page_path
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append((page_path.name, file_name, anchor))
    assert broken_links == []


@pytest.fixture(scope="module")
def api_generator():
    """Return the globals of docs/generate_api.py."""
    return runpy.run_path(str(DOCS_DIRECTORY / "generate_api.py"))


def test_api_reference_is_up_to_date(api_generator):
    actual = (DOCS_DIRECTORY / "api.md").read_text(encoding="utf-8")
    assert actual == api_generator["render_page"](), "docs/api.md is out of date: run `make docs`"


def test_public_names_have_docstrings(api_generator):
    assert api_generator["list_undocumented_names"]() == []
