"""Reads the annotated fields of a plugin class, and checks their names against those of the base classes."""

import re
from annotationlib import Format, get_annotations
from collections.abc import Iterable
from typing import Any, ClassVar, Union, get_args, get_origin, get_type_hints

from ..core.errors import PluginError

_READ_ONLY_NAMES = ("seed", "title")
"""The attributes whose values the harness determines."""


def _is_harness_class(base: type) -> bool:
    return base.__module__.partition(".")[0] == __name__.partition(".")[0]


def _is_class_variable(annotation: Any) -> bool:
    if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
        return re.match(r"(\w+\.)?ClassVar\b", text) is not None
    return ClassVar in (annotation, get_origin(annotation))


def _get_own_annotations(base: type) -> dict[str, Any]:
    return get_annotations(base, format=Format.FORWARDREF)


def list_reserved_names(plugin_class: type, field_types: tuple[type, ...]) -> set[str]:
    """Return the attributes that the harness's base classes of `plugin_class` define, except their fields.

    A field is an attribute whose value has one of `field_types`.
    """
    return {*_READ_ONLY_NAMES} | {
        name
        for base in filter(_is_harness_class, plugin_class.__mro__)
        for name in (*vars(base), *_get_own_annotations(base))
        if not isinstance(vars(base).get(name), field_types)
    }


def check_field_names(plugin_class: type, field_types: tuple[type, ...]) -> None:
    """Raise `PluginError` if `plugin_class` declares a field with a reserved name.

    It may set a class attribute of the harness, such as `name` or `needs_classifier`, with an annotation.
    """
    reserved_names = list_reserved_names(plugin_class, field_types)
    harness_attributes = {
        name: value
        for base in filter(_is_harness_class, reversed(plugin_class.__mro__))
        for name, value in vars(base).items()
    }
    for base in (base for base in plugin_class.__mro__ if not _is_harness_class(base)):
        annotations = _get_own_annotations(base)
        for name in sorted(reserved_names & {*annotations, *vars(base)}):
            value, inherited_value = vars(base).get(name), harness_attributes.get(name)
            is_conflict = name in annotations and not _is_valid_override(name, value, inherited_value)
            if is_conflict or name in _READ_ONLY_NAMES or isinstance(value, field_types):
                raise PluginError(
                    f"{base.__name__}.{name}: the name '{name}' is reserved by the plugin's base class, "
                    "so it cannot be an option, a part or fitted state; rename it"
                )


def _is_valid_override(name: str, value: Any, inherited_value: Any) -> bool:
    """Return whether the annotated `value` can replace `inherited_value`, the base class's attribute `name`."""
    if callable(inherited_value) or isinstance(inherited_value, classmethod):
        return callable(value)
    if name == "kind":
        return bool(value == inherited_value)
    return not isinstance(inherited_value, str | int) or isinstance(value, type(inherited_value) | None)


def get_field_annotations(plugin_class: type, excluded_names: Iterable[str]) -> dict[str, Any]:
    """Return the evaluated annotation of each public instance attribute that is not in `excluded_names`.

    The others are not evaluated, so they may name types that are imported only for type checking.
    """
    declarations = {
        name: (base, annotation)
        for base in reversed(plugin_class.__mro__)
        for name, annotation in _get_own_annotations(base).items()
        if name[0] != "_" and name not in excluded_names
    }
    hints: dict[str, Any] = {}
    for name, (base, annotation) in declarations.items():
        if not _is_class_variable(annotation):
            holder = type(name, (), {"__annotations__": {name: annotation}, "__module__": base.__module__})
            try:
                hints |= get_type_hints(holder, localns=dict(vars(base)), include_extras=True)
            except NameError as error:
                raise PluginError(
                    f"{base.__name__}.{name}: the type of an option or a part must exist at run time ({error})"
                ) from None
    return hints


def remove_sentinels(annotation: Any) -> Any:
    """Return `annotation` without the sentinels in its union, for which pydantic has no schema."""
    if get_origin(annotation) is not Union:
        return annotation
    return Union[*(member for member in get_args(annotation) if not isinstance(member, sentinel))]
