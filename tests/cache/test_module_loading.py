"""Tests of the isolation, reloading and fingerprinting of users' files and their helpers."""

import importlib
import pickle
import sys
import time

import pytest

from bench.api.registry import Registry
from bench.cache import helper_imports
from bench.cache.fingerprint import ParsedModule, compute_fingerprint, get_library_version
from bench.cache.module_loading import import_file, read_local_sources
from bench.cluster.pickling import pickle_with_user_code
from bench.core.hashing import hash_values

STATIC_IMPORTS = [
    "from utils import VALUE\ndef get_value(): return VALUE",
    "import utils\ndef get_value(): return utils.VALUE",
    "def get_value():\n    from utils import VALUE\n    return VALUE",
    "def get_value():\n    def load_value():\n        import utils\n        return utils.VALUE\n"
    "    return load_value()",
    "lazy import utils\ndef get_value(): return utils.VALUE",
    "lazy from utils import VALUE\ndef get_value(): return VALUE",
    "import package.inner\ndef get_value(): return package.inner.VALUE",
    "lazy import package.inner\ndef get_value(): return package.inner.VALUE",
    "from package import read_value\ndef get_value(): return read_value()",
    "def get_value():\n    from namespace.nested import inner\n    return inner.VALUE",
]
DYNAMIC_IMPORT = (
    "import importlib\nVALUE = importlib.import_module('utils').VALUE\ndef get_value(): return VALUE"
)


def write_files(directory, sources):
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    return directory / "main.py"


def write_project(directory, source, value):
    sources = {
        "main.py": source,
        "utils.py": f"VALUE = {value}",
        "package/__init__.py": "def read_value():\n    from . import inner\n    return inner.VALUE",
        "package/inner.py": "from utils import VALUE",
        "namespace/nested/inner.py": "from package.inner import VALUE",
    }
    return write_files(directory, sources)


@pytest.mark.parametrize("source", [*STATIC_IMPORTS, DYNAMIC_IMPORT])
def test_directories_have_separate_helpers(tmp_path, source):
    functions = [
        import_file(write_project(tmp_path / str(index), source, value)).get_value
        for index, value in enumerate((1, 2, 1))
    ]
    fingerprints = [compute_fingerprint(function) for function in functions]
    assert [function() for function in functions] == [1, 2, 1]
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


@pytest.mark.parametrize("source", [*STATIC_IMPORTS, DYNAMIC_IMPORT])
def test_function_runs_fingerprinted_text_after_edit_and_next_import_reloads(tmp_path, source):
    functions, fingerprints = [], []
    for value in (1, 2, 3):
        functions.append(import_file(write_project(tmp_path, source, value)).get_value)
        fingerprints.append(compute_fingerprint(functions[-1]))
        if value == 2:
            assert functions[-1]() == 2
    assert [function() for function in functions] == [1, 2, 3]
    assert len(set(fingerprints)) == 3


@pytest.mark.parametrize("source", STATIC_IMPORTS)
def test_pickled_function_keeps_its_helpers(tmp_path, source):
    pickles = []
    for value in (1, 2):
        path = write_project(tmp_path / str(value), f"lazy import no_such_module\n{source}", value)
        compute_fingerprint((module := import_file(path)).get_value)
        pickles.append(pickle_with_user_code(module))
        (path.parent / "utils.py").write_text("VALUE = 0")
    assert [pickle.loads(content).get_value() for content in pickles] == [1, 2]


def test_files_in_one_directory_share_helpers(tmp_path):
    path = write_files(tmp_path, {"main.py": "import utils", "other.py": "import utils", "utils.py": ""})
    assert import_file(path).utils is import_file(tmp_path / "other.py").utils


def test_sibling_does_not_shadow_library(tmp_path):
    path = write_files(tmp_path, {"main.py": "import wave, pywt", "wave.py": "1 / 0", "pywt.py": "1 / 0"})
    assert import_file(path).pywt is sys.modules["pywt"]


def test_helper_on_search_path_is_reloaded_and_picklable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "lib")
    for value in (1, 2):
        sources = {"main.py": "from path_helper import Item", "lib/path_helper.py": f"class Item: x = {value}"}
        item = import_file(write_files(tmp_path, sources)).Item()
        assert (pickle.loads(pickle.dumps(item)).x, type(item).__module__) == (value, "path_helper")


def test_helper_that_program_imported_is_shared_until_edited(tmp_path, monkeypatch):
    path = write_files(tmp_path, {"main.py": "import script_helper", "script_helper.py": "VALUE = 1"})
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("script_helper")
    monkeypatch.setattr(
        helper_imports, "_START_TIME_NS", (tmp_path / "script_helper.py").stat().st_ctime_ns + 1
    )
    assert import_file(path).script_helper is helper
    time.sleep(0.02)
    write_files(tmp_path, {"script_helper.py": "VALUE = 2"})
    assert import_file(path).script_helper.VALUE == 2
    assert sys.modules.pop("script_helper") is helper


def test_file_read_by_shared_helper_changes_each_fingerprint(tmp_path):
    source = "from utils import VALUE\ndef get_value(): return VALUE"
    helper = "from pathlib import Path\nVALUE = Path(__file__).with_name('value').read_text()"
    fingerprints = []
    for value in "121":
        write_files(tmp_path, {"main.py": source, "other.py": source, "utils.py": helper, "value": value})
        functions = [import_file(tmp_path / name).get_value for name in ("main.py", "other.py")]
        assert [function() for function in functions] == [value, value]
        (fingerprint,) = {compute_fingerprint(function) for function in functions}
        fingerprints.append(fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]
    assert read_local_sources(tmp_path).keys() == {"main.py", "other.py", "utils.py", "value"}


def test_paths_and_links_to_one_file_are_one_plugin(tmp_path, monkeypatch):
    source = "import bench\nclass Mine(bench.Detector):\n    name = 'mine'\n    def score(self): pass"
    path = write_files(tmp_path, {"main.py": source})
    (tmp_path / "symbolic.py").symlink_to(path)
    (tmp_path / "hard.py").hardlink_to(path)
    monkeypatch.chdir(tmp_path)
    registry = Registry(["symbolic.py", path, "main.py", "hard.py"])
    assert registry.files == [path]
    assert registry.get_plugin("detector", "mine").__name__ == "Mine"


def test_type_statement_affects_only_definitions_that_use_it(tmp_path):
    fingerprints = []
    for alias in ("int", "float"):
        source = f"type Number = {alias}\ndef use_alias(x: Number): pass\ndef ignore_alias(): pass"
        module = import_file(write_files(tmp_path, {"main.py": source}))
        fingerprints.append([compute_fingerprint(module.use_alias), compute_fingerprint(module.ignore_alias)])
    assert [old == new for old, new in zip(*fingerprints, strict=True)] == [False, True]


@pytest.mark.parametrize(("is_main", "expected_names"), [(True, {"SIGN", "Mine"}), (False, {"OTHER"})])
def test_only_executed_branch_of_main_guard_defines_names(is_main, expected_names):
    source = "if __name__ == '__main__':\n    for SIGN in (1,): run()\n    class Mine: pass\nelse: OTHER = 1"
    assert ParsedModule(source, "", is_main=is_main).definitions.keys() == expected_names


@pytest.mark.parametrize(
    ("import_name", "distribution"), [("sklearn", "scikit-learn"), ("PIL", "pillow"), ("pywt", "PyWavelets")]
)
def test_library_version_is_resolved_by_import_name(import_name, distribution):
    expected_version = importlib.metadata.version(distribution)
    assert get_library_version(import_name) == get_library_version(distribution) == expected_version


def test_digest_distinguishes_key_types():
    assert hash_values({1: 0}) != hash_values({"1": 0})
    assert hash_values({1: 0, "a": 0}) == hash_values(frozendict({"a": 0, 1: 0}))
