"""Run directories and guards of released versions open with the same scores and flags."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bench
from bench.api.registry import KINDS, Registry

FIXTURES = Path(__file__).parents[1] / "fixtures"
DETECTORS = ["jury", "kd", "odds", "g-ad", "projection"]
STORED_NAMES = json.loads((FIXTURES / "stored-names-0.3.json").read_text())


def assert_stored_outputs(guard_directory, detector):
    expected = load_file(FIXTURES / "verdicts-0.3.safetensors")
    actual = bench.load(guard_directory, plugins=[FIXTURES / "user_plugin.py"])(expected["images"])
    torch.testing.assert_close(actual.scores, expected[f"{detector}.scores"], rtol=1e-3, atol=1e-3)
    assert actual.flags.equal(expected[f"{detector}.flags"])
    assert actual.labels.equal(expected[f"{detector}.labels"])


@pytest.mark.parametrize("detector", DETECTORS)
def test_stored_guard_reproduces_outputs(detector):
    assert_stored_outputs(FIXTURES / f"guard-0.3-{detector}", detector)


@pytest.mark.parametrize("detector", DETECTORS)
def test_guard_exported_from_stored_run_reproduces_outputs(detector, tmp_path):
    corrector = "jury" if detector == "jury" else None
    bench.export(FIXTURES / "run-0.3", detector, tmp_path / "guard", fpr=0.1, corrector=corrector)
    assert_stored_outputs(tmp_path / "guard", detector)


def list_declared_names(plugin):
    """Return the options, the `Literal` values of options and the part fields of the class `plugin`."""
    names = [f"part {field}: {part.name}" for field, part in plugin.get_part_types().items()]
    for option, schema in plugin.get_option_schema().model_json_schema()["properties"].items():
        variants = [schema, schema.get("items", {}), *schema.get("anyOf", [])]
        names += [f"option {option}", *(f"option {option}={v}" for s in variants for v in s.get("enum", []))]
    return sorted(names)


def list_state_names(method_directory):
    """Return the fitted fields and the tensor names that are saved in `method_directory`."""
    fields = json.loads((method_directory / "state.json").read_text())
    return sorted({*fields, *load_file(method_directory / "tensors.safetensors")})


def collect_declared_names():
    registry = Registry()
    return {f"{kind} {p.name}": list_declared_names(p) for kind in KINDS for p in registry.list_plugins(kind)}


def collect_state_names(environment):
    registry, output_directory = Registry(), environment.temporary_directory / "out"
    methods = {f"{kind}s": registry.list_names(kind) for kind in ("detector", "corrector")}
    environment.run(attacks=[], defended=registry.list_names("model"), out=output_directory, **methods)
    directories = sorted((output_directory / "fitted").glob("*/*/"))
    return {f"{path.parent.name} {bench.base_name(path.name)}": list_state_names(path) for path in directories}


def find_missing_names(expected, actual):
    missing = {plugin: set(names) - set(actual.get(plugin, [])) for plugin, names in expected.items()}
    return {plugin: names for plugin, names in missing.items() if names}


def test_built_in_plugins_keep_declared_names():
    assert find_missing_names(STORED_NAMES["declared"], collect_declared_names()) == {}


def test_built_in_plugins_keep_state_names(warm_cache_environment):
    assert find_missing_names(STORED_NAMES["state"], collect_state_names(warm_cache_environment)) == {}
