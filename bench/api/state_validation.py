"""Checks that stored state has the fields that a plugin's current code uses."""

from collections.abc import Collection

from ..cache.fingerprint import list_attribute_names
from ..core.errors import PluginError
from .component import Component


def validate_state_names(
    plugin: Component,
    stored_names: Collection[str],
    built_names: Collection[str],
    stored_declared_names: Collection[str] | None,
) -> None:
    """Raise `PluginError` if `stored_names` lacks a fitted field of `plugin`, or has an unknown one.

    State need not be declared. A name is unknown if it would hide an option or a part, or if it is neither
    declared, nor among the `built_names` that `build` assigned, nor an attribute in the plugin's source code.
    `fit` may leave a field unassigned, so one is missing only if it is not among `stored_declared_names`.
    Where those were not stored, a field is missing only if an unknown name indicates that it was renamed.
    """
    declared_names = plugin.list_fitted_names()
    unknown_names = set(stored_names) - {*declared_names, *built_names}
    if unknown_names:
        source_names = list_attribute_names(type(plugin))
        field_names = {*plugin.get_option_schema().model_fields, *plugin.get_part_types(), "seed"}
        unknown_names -= (unknown_names if source_names is None else source_names) - field_names
    if stored_declared_names is None:
        stored_declared_names = () if unknown_names else declared_names
    problems = [
        f"{description} {', '.join(map(repr, sorted(names)))}"
        for description, names in (
            ("lacks the fitted fields", set(declared_names) - {*stored_names, *stored_declared_names}),
            ("has the unknown fields", unknown_names),
        )
        if names
    ]
    if problems:
        raise PluginError(
            f"the stored state of {plugin.title} {' and '.join(problems)}. "
            "Fit it again, or raise state_version and define migrate_state()"
        )
