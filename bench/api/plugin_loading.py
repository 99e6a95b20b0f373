"""Builds a plugin's modules, and restores its saved state."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..cache import serialization
from ..cache.module_loading import find_definition
from ..core import precision
from ..core.errors import PluginError, format_exception
from ..core.seeding import derive_seed, use_seed
from ..core.task import Task
from .component import DECLARED_FIELDS_KEY, STATE_VERSION_KEY
from .interfaces import Fittable
from .state_validation import validate_state_names


def build_plugin[F: Fittable](
    unfitted_plugin: F, seed: int, task: Task, parts: Mapping[str, Fittable], device: torch.device
) -> F:
    """Return a clone of `unfitted_plugin` with `seed`, fitted `parts`, and untrained modules for `task`.

    The modules are moved to `device`.
    """
    plugin = unfitted_plugin.clone(seed)
    for name in unfitted_plugin.get_parts():
        delattr(plugin, name)
    vars(plugin).update(parts)
    with use_seed(derive_seed(seed, "build")):
        plugin.build(task.model_copy(deep=True))
    for module in serialization.iter_modules(plugin.get_state()):
        precision.move_to_device(module, device)
    return plugin


def restore_state[F: Fittable](plugin: F, state_directory: Path, device: torch.device) -> F:
    """Replace the state of the built `plugin` with that in `state_directory`, on `device`, and return it.

    State of an older version is migrated. Raise `PluginError` if the state does not match the plugin.
    """
    state, initial_state = serialization.read_state(state_directory, device), plugin.get_state()
    declared_names = state.pop(DECLARED_FIELDS_KEY, None)
    state = _migrate_state(plugin, state)
    for key in (STATE_VERSION_KEY, DECLARED_FIELDS_KEY):
        initial_state.pop(key, None)
    validate_state_names(plugin, state, initial_state, declared_names)
    for name in initial_state:
        delattr(plugin, name)
    find_type = partial(find_definition, type(plugin))
    vars(plugin).update(serialization.restore_objects(state, initial_state, find_type))
    for module in serialization.iter_modules(plugin.get_state()):
        precision.freeze_module(module)
    return plugin


def _migrate_state(plugin: Fittable, state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `state` in the `state_version` of `plugin`, without its version key."""
    version = state.pop(STATE_VERSION_KEY, 1)
    if version == plugin.state_version:
        return state
    if not isinstance(version, int) or version > plugin.state_version:
        raise PluginError(
            f"the stored state of {plugin.title} has version {version!r}, which needs a newer plugin; "
            f"this one has state_version {plugin.state_version}"
        )
    try:
        return dict(plugin.migrate_state(state, version))
    except Exception as error:
        raise PluginError(
            f"{plugin.title} cannot migrate its stored state from version {version} to "
            f"{plugin.state_version}: {format_exception(error)}"
        ) from error
