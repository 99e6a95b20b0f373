"""Tests of reserved names, option types, and the validation and migration of stored state."""

import json
import textwrap
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

import bench
from bench.api.component import DECLARED_FIELDS_KEY
from bench.api.method_io import read_method, read_method_files
from bench.api.option_files import store_options
from bench.api.plugin_loading import build_plugin, restore_state
from bench.api.registry import Registry
from bench.cache.module_loading import import_file
from bench.cache.serialization import save_state
from bench.core.errors import PluginError

CPU, TASK = torch.device("cpu"), bench.Task(shape=(1, 4, 4), classes=2)


@pytest.fixture
def define_plugin(tmp_path):
    """Return a function that imports a detector class with the class body `body`, preceded by `header`."""

    def import_class(body, header="", directory=tmp_path):
        (directory / "plugin.py").write_text(
            f"{header}\nimport bench, torch\nclass Mine(bench.Detector):\n    name = 'mine'\n"
            f"    def score(self, images, classifier): pass\n{textwrap.indent(body, '    ')}"
        )
        return import_file(directory / "plugin.py").Mine

    return import_class


def save_fitted(plugin_class, directory):
    plugin = build_plugin(plugin_class(), 0, TASK, {}, CPU)
    plugin.fit(None)
    save_state(directory, plugin.get_state())


def load_fitted(plugin_class, directory):
    return restore_state(build_plugin(plugin_class(), 0, TASK, {}, CPU), directory, CPU)


@pytest.mark.parametrize(
    "declaration",
    [
        *("seed: int = 5", "seed = 5", "check: bool = True", "title: str = 'a'", "kind: str = 'fast'"),
        *("control: float = 0.5", "fit: int", "paper: str = bench.option('a', 'Help')"),
        *("build: int = bench.fitted()", "get_summary: int = 1", "state_version: int = bench.fitted()"),
    ],
)
def test_reserved_name_is_rejected_at_class_definition(define_plugin, declaration):
    with pytest.raises(PluginError, match=f"'{declaration.split()[0].rstrip(':')}' is reserved"):
        define_plugin(declaration)


def test_unreserved_names_are_options_and_annotated_overrides_are_not(define_plugin):
    options = {"parts": 1, "state": 2, "options": 3, "norm": 4, "goal": 5}
    body = "".join(f"{name}: int = 0\n" for name in options)
    plugin_class = define_plugin(
        f"{body}paper: str = 'A'\nneeds_classifier: bool = False\nstate_version: int = 2"
    )
    assert plugin_class(**options).clone(7).get_options() == options


@pytest.mark.parametrize("annotation", ["int", "int | UNSET"])
def test_sentinel_default_survives_cloning(define_plugin, annotation):
    plugin_class = define_plugin(
        f"limit: {annotation} = bench.option(UNSET, 'Help', ge=1)", "UNSET = sentinel('UNSET')"
    )
    plugins = [plugin_class().clone(0), plugin_class(limit="3").clone(0)]
    assert [repr(plugin.limit) for plugin in plugins] == ["UNSET", "3"]
    assert plugins[0].compute_cache_key() != plugins[1].compute_cache_key()


@pytest.mark.parametrize(
    "header", ["", "from __future__ import annotations", "lazy from no_such_module import Table"]
)
def test_fitted_annotation_may_name_unavailable_type(define_plugin, header):
    body = "table: list[Table] = bench.fitted()\nother: ClassVar[Table]\nfile: Path | None = None"
    plugin_class = define_plugin(body, f"{header}\nfrom pathlib import Path\nfrom typing import ClassVar")
    assert plugin_class(file="a").file == Path("a")


class Source(BaseModel):
    file: Path


class Reader(bench.Part):
    name = "reader"
    file: Path | None = None


class FileDetector(bench.Detector):
    name = "files"
    files: list[Path] = bench.option([], "Files")
    by_name: frozendict[str, Path] = frozendict()
    source: Source | None = None
    default_file: Path = Path(__file__)
    reader: Reader = bench.shared()

    def score(self, images, classifier):
        pass


@pytest.mark.parametrize(
    "make_options",
    [
        lambda path: {"files": [path]},
        lambda path: {"by_name": {"a": path}},
        lambda path: {"source": {"file": path}},
        lambda path: {"reader": {"file": path}},
    ],
)
def test_nested_path_is_hashed_by_content_and_stored_without_absolute_path(tmp_path, make_options):
    keys, path, directory = [], tmp_path / "table.txt", tmp_path / "method"
    for text in "121":
        path.write_text(text)
        keys.append((plugin := FileDetector(**make_options(path))).compute_cache_key())
    assert keys[0] == keys[2] != keys[1]

    metadata = {"kind": "detector", "name": "files", "seed": 0, "task": TASK.model_dump(), "parts": {}}
    text = json.dumps(metadata | {"options": store_options(plugin, directory)})
    assert '"/' not in text
    (directory / "method.json").write_text(text)
    save_state(directory, {})
    path.unlink()
    assert read_method_files(tmp_path, "method")["method/option-files/0/table.txt"] == b"1"
    loaded_plugin = read_method(tmp_path, "method", Registry([FileDetector]), CPU)
    expected_plugin = FileDetector(**make_options(directory / "option-files/0/table.txt"))
    assert loaded_plugin.dump_options() == expected_plugin.dump_options()


@pytest.mark.parametrize(
    ("option_path", "expected_path"), [("project", "."), ("", ".."), ("project/runs", "runs")]
)
def test_directory_that_contains_working_or_output_directory_is_not_copied(
    tmp_path, monkeypatch, option_path, expected_path
):
    (directory := tmp_path / "project/runs/method").mkdir(parents=True)
    (directory.parent / "private.txt").write_text("1")
    monkeypatch.chdir(tmp_path / "project")
    assert store_options(FileDetector(files=[tmp_path / option_path]), directory)["files"] == [expected_path]
    assert not list(directory.iterdir())


@pytest.mark.parametrize(
    ("stored_names", "message"),
    [
        (["offset"], "lacks the fitted fields 'mean'\\."),
        (["average"], "lacks the fitted fields 'mean' and has the unknown fields 'average'"),
        (["mean", "offset", "extra"], "has the unknown fields 'extra'"),
        (["mean", "level"], "has the unknown fields 'level'"),
    ],
)
def test_mismatched_state_is_rejected_on_loading(define_plugin, tmp_path, stored_names, message):
    plugin_class = define_plugin(
        "level: int = 1\nmean: float = bench.fitted()\ndef fit(self, context): self.offset = self.level"
    )
    save_state(tmp_path, dict.fromkeys(stored_names, 1) | {DECLARED_FIELDS_KEY: []})
    with pytest.raises(PluginError, match=message):
        load_fitted(plugin_class, tmp_path)


@pytest.mark.parametrize("metadata", [{}, {DECLARED_FIELDS_KEY: ["mean", "scale"]}], ids=["0.3.0", "current"])
def test_field_that_fit_left_unassigned_is_accepted_but_renamed_field_is_not(define_plugin, tmp_path, metadata):
    save_state(tmp_path, {"mean": 1} | metadata)
    source = "{}: float = bench.fitted()\nscale: float = bench.fitted()"
    assert load_fitted(define_plugin(source.format("mean")), tmp_path).mean == 1
    with pytest.raises(PluginError, match="lacks the fitted fields 'average'"):
        load_fitted(define_plugin(source.format("average")), tmp_path)


@pytest.mark.parametrize("statement", ["setattr(self, 'a' + 'b', 3)", "assign_value(self)", "self.__ab = 3"])
def test_undeclared_state_loads(define_plugin, tmp_path, statement):
    plugin_class = define_plugin(
        f"def fit(self, context): {statement}", "def assign_value(plugin): plugin.ab = 3"
    )
    save_fitted(plugin_class, tmp_path)
    assert list(load_fitted(plugin_class, tmp_path).get_state().values())[:-1] == [3]


def test_older_state_is_migrated_and_newer_state_is_refused(define_plugin, tmp_path):
    old_class = define_plugin(
        "def build(self, task): self.net = torch.nn.Linear(1, 1)\n"
        "def fit(self, context): self.net.bias.data.fill_(7)"
    )
    save_fitted(old_class, tmp_path)
    with pytest.raises(PluginError, match="from version 1 to 2: Mine does not define migrate_state"):
        load_fitted(define_plugin("state_version = 2"), tmp_path)
    new_class = define_plugin(
        "state_version = 3\nscale: int = bench.fitted()\n"
        "def build(self, task): self.head = torch.nn.Linear(1, 1)\n"
        "def migrate_state(self, state, version): return {'head': state['net'], 'scale': version}"
    )
    plugin = load_fitted(new_class, tmp_path)
    assert (plugin.head.bias.item(), plugin.scale) == (7, 1)
    save_state(tmp_path, plugin.get_state())
    assert load_fitted(new_class, tmp_path).scale == 1
    with pytest.raises(PluginError, match="version 3, which needs a newer plugin"):
        load_fitted(old_class, tmp_path)


@pytest.mark.parametrize("import_statement", ["", "lazy from utils import Pair"])
def test_named_tuple_and_frozendict_round_trip(define_plugin, tmp_path, import_statement):
    body = (
        "def build(self, task): self.table = frozendict({1: Pair(torch.nn.Linear(1, 1), 2)})\n"
        "def fit(self, context): self.table[1].net.bias.data.fill_(7); self.pair = Pair(None, 3)"
    )
    for scale in (1, 10):  # The second directory has its own class of the same name.
        (directory := tmp_path / str(scale)).mkdir()
        source = (
            "import typing\nclass Pair(typing.NamedTuple):\n    net: object\n    count: int\n"
            f"    def scale_count(self): return self.count * {scale}"
        )
        (directory / "utils.py").write_text(source)
        plugin_class = define_plugin(body, import_statement or source, directory)
        if scale == 1:
            save_fitted(plugin_class, tmp_path)
        plugin = load_fitted(plugin_class, tmp_path)
        assert type(plugin.table) is frozendict
        assert (plugin.table[1].net.bias.item(), plugin.table[1].net.training) == (7, False)
        assert plugin.pair.scale_count() == 3 * scale
