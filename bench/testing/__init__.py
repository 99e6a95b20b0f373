"""Plugin contract checks, used by `bench check` and by plugin authors' pytest suites.

@pytest.mark.parametrize("check", bench.testing.checks(MyDetector), ids=str)
def test_contract(check):
    check()
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from .. import runner
from ..api.attack import Attack
from ..api.component import Component
from ..api.registry import Registry
from ..cache.module_loading import is_imported_file
from ..config.plan import Plan
from ..config.suite import load_suite, nest_settings
from ..core.errors import InputError, format_unknown_name
from ..core.user_paths import expand_user_path
from ..pipeline.experiment import Experiment
from .contract import AttackContractChecks, Check, MethodContractChecks

_SUITE_NAME = "check"
_CHECKED_KINDS = ("detector", "corrector", "attack")


@cache
def _run_check_experiment(cache_directory: str | Path | None) -> Experiment:
    """Run the `check` suite once per `cache_directory`, and return the completed experiment."""
    experiment = runner.prepare_experiment(_SUITE_NAME, cache=cache_directory, quiet=True)
    experiment.run(create_plots=False)
    return experiment


def _create_contract_checks(
    unfitted_plugin: Component, cache_directory: str | Path | None
) -> AttackContractChecks | MethodContractChecks:
    """Return the contract checks for the kind of `unfitted_plugin`, without running the experiment yet."""
    get_experiment = partial(_run_check_experiment, cache_directory)
    if isinstance(unfitted_plugin, Attack):
        return AttackContractChecks(unfitted_plugin, get_experiment)
    return MethodContractChecks(unfitted_plugin, get_experiment)


def checks(plugin: type[Component] | Component, cache: str | Path | None = None) -> list[Check]:
    """Return callables that raise an exception if `plugin` violates its contract.

    A class is checked with its default options, and an instance with its own. `cache` is the cache directory.
    """
    return _create_contract_checks(plugin() if isinstance(plugin, type) else plugin, cache).list_checks()


def collect_contract_checks(
    targets: Sequence[str],
    plugin_files: Iterable[Path],
    settings: Mapping[str, Any],
    cache_directory: Path | None,
) -> list[AttackContractChecks | MethodContractChecks]:
    """Return the contract checks of each plugin named in `targets`, with `settings` applied to its options.

    `targets` contains plugin names and `.py` paths. If it contains no name, every plugin defined in those
    paths or in `plugin_files` is selected. Raise `InputError` if a name is unknown or no plugin is selected.
    """
    requested_names = [target for target in targets if not target.endswith(".py")]
    paths: list[Path | str] = [*plugin_files, *(target for target in targets if target.endswith(".py"))]
    registry = Registry(map(expand_user_path, paths))
    registry.raise_load_errors()
    registered_plugins = [plugin for kind in _CHECKED_KINDS for plugin in registry.list_plugins(kind)]
    registered_names = {plugin.name for plugin in registered_plugins}
    for name in set(requested_names) - registered_names:
        raise InputError(format_unknown_name("plugin", name, registered_names))
    selected_plugins = [
        plugin
        for plugin in registered_plugins
        if (
            plugin.name in requested_names
            if requested_names
            else is_imported_file(sys.modules[plugin.__module__])
        )
    ]
    if not selected_plugins:
        raise InputError(
            "targets must include the name of a detector, corrector or attack, or a file that defines one; "
            f"got {[str(path) for path in paths]}"
        )
    plan = Plan(load_suite(_SUITE_NAME), registry, nest_settings(settings))
    return [
        _create_contract_checks(plan.create_plugin(plugin.kind, plugin.name), cache_directory)
        for plugin in selected_plugins
    ]
