"""The base class of all plugins, and the declarations of options, shared parts and fitted state."""

import inspect
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import to_jsonable_python

from ..cache.fingerprint import compute_fingerprint
from ..core.errors import InputError, PluginError, format_unknown_name, format_validation_error
from ..core.hashing import hash_path, hash_values
from ..core.user_paths import expand_user_path
from .field_declarations import check_field_names, get_field_annotations, list_reserved_names, remove_sentinels

STATE_VERSION_KEY = "state_version"
"""The key of the version in stored state. It is absent for version 1."""
DECLARED_FIELDS_KEY = "declared fields"
"""The key of the fitted fields that the plugin declared when its state was stored, assigned or not."""


@dataclass(frozen=True)
class _OptionField:
    default: Any
    help: str = ""
    constraints: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _SharedField:
    forwarded_options: tuple[str, ...]


class _FittedField:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Self:
        if instance is None:
            return self
        raise AttributeError(f"fitted field '{self.name}' has no value: assign it in build() or fit()")


_FIELD_TYPES = (_OptionField, _SharedField, _FittedField)


def option[T](default: T, help: str, **constraints: float) -> T:
    """Declare an option with `default`, the text `help` and numeric `constraints` (`gt`, `ge`, `lt`, `le`).

    An annotated field with a plain default value is also an option.
    """
    return _OptionField(default, help, constraints)  # type: ignore[return-value]


def fitted() -> Any:
    """Declare an annotated field as state that `build` or `fit` assigns, rather than as an option."""
    return _FittedField()


def shared(*options: str) -> Any:
    """Declare a field whose type is a `Part`, and forward this plugin's `options` to that part."""
    return _SharedField(options)


class Component:
    """The base class of all plugins."""

    kind: ClassVar[str]
    """The plugin kind: "model", "attack", "detector", "corrector" or "part"."""
    name: ClassVar[str]
    """The name under which the plugin is registered."""
    paper: ClassVar[str] = ""
    """The citation of the paper that describes the plugin."""
    control: ClassVar[bool] = False
    """Whether the plugin is a baseline for interpreting results. A control attack is excluded from the ranking.
    """

    state_version: ClassVar[int] = 1
    """The version of the plugin's fitted state. Increase it when the fields or their meaning change."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Raise `PluginError` if the subclass declares a field with a name that the base classes use."""
        super().__init_subclass__(**arguments)
        check_field_names(cls, _FIELD_TYPES)

    def __init__(self, /, **options: Any) -> None:
        """Validate and set `options`. The value for a part field is a dict of that part's options."""
        part_options = {name: options.pop(name, {}) for name in self.get_part_types()}
        validated_options = self._validate_options(options)
        vars(self).update(dict(validated_options), _options=validated_options, seed=0)
        self.seed: int
        """The random seed of the plugin."""
        for name, part_type in self.get_part_types().items():
            forwarded_options = {key: getattr(self, key) for key in getattr(type(self), name).forwarded_options}
            if not isinstance(part_options[name], dict):
                raise InputError(
                    f"{self.title}: '{name}' is a part and takes a dict of options, "
                    f"got {part_options[name]!r}; set them as {name}.OPTION"
                )
            for key in forwarded_options.keys() & part_options[name].keys():
                raise InputError(
                    f"{self.title} forwards option '{key}' to its part '{name}': "
                    f"use {self.kind}.{self.name}.{key}"
                )
            setattr(self, name, part_type(**part_options[name], **forwarded_options))
        self.check()

    def check(self) -> None:
        """Raise `InputError` if the option values are inconsistent with each other."""

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Return `state`, which was stored with the older `version`, converted to `state_version`.

        It is called after `build`. In `state`, each module is a dict of its weights.
        """
        raise PluginError(f"{type(self).__name__} does not define migrate_state()")

    def _validate_options(self, options: dict[str, Any]) -> BaseModel:
        schema = self.get_option_schema()
        for name in options.keys() - schema.model_fields.keys():
            raise InputError(f"{self.title}: {format_unknown_name('option', name, schema.model_fields)}")
        try:
            return schema(
                **{
                    name: value
                    for name, value in options.items()
                    if not (isinstance(value, sentinel) and value is schema.model_fields[name].default)
                }
            )
        except ValidationError as error:
            raise InputError(f"{self.title}: {format_validation_error(error)}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.get_option_schema().model_fields:
            raise PluginError(
                f"'{name}' is an option and is read-only; store a tuned value in another attribute"
            )
        super().__setattr__(name, value)

    @property
    def title(self) -> str:
        """The kind and the name of the plugin, such as "detector kd"."""
        return f"{self.kind} {self.name}"

    @classmethod
    @cache
    def _get_field_types(cls) -> dict[str, Any]:
        """Return the type of each option and part, keyed by field name."""
        return get_field_annotations(cls, {*list_reserved_names(cls, _FIELD_TYPES), *cls.list_fitted_names()})

    @classmethod
    def list_fitted_names(cls) -> list[str]:
        """Return the names of the fields that are declared with `fitted`."""
        attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        return [name for name, value in attributes.items() if isinstance(value, _FittedField)]

    @classmethod
    @cache
    def get_option_schema(cls) -> type[BaseModel]:
        """Return a pydantic model that has one field for each option."""
        fields: dict[str, Any] = {}
        for name, hint in cls._get_field_types().items():
            declarations = [vars(base)[name] for base in cls.__mro__ if name in vars(base)] or [...]
            if isinstance(declarations[0], _SharedField):
                continue
            # A subclass that overrides only the default inherits the help text and the constraints.
            option_field = next(
                (value for value in declarations if isinstance(value, _OptionField)), _OptionField(...)
            )
            default = option_field.default if declarations[0] is option_field else declarations[0]
            constraints: dict[str, Any] = option_field.constraints
            field_info = Field(
                description=option_field.help, validate_default=not isinstance(default, sentinel), **constraints
            )
            fields[name] = (Annotated[remove_sentinels(hint), field_info], default)
        config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=())
        try:
            return create_model(cls.__name__, __config__=config, **fields)
        except PydanticUserError as error:
            raise PluginError(
                f"{cls.__name__} has an annotated field that cannot be an option; "
                f"mark fitted state with `= bench.fitted()` ({str(error).partition('. ')[0]})"
            ) from None

    @classmethod
    def get_part_types(cls) -> dict[str, type[Component]]:
        """Return the class of each shared part, keyed by field name."""
        return {
            name: hint
            for name, hint in cls._get_field_types().items()
            if isinstance(getattr(cls, name, None), _SharedField)
        }

    @classmethod
    def get_summary(cls) -> str:
        """Return the first paragraph of the class docstring as a single line."""
        return inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].replace("\n", " ")

    def get_parts(self) -> dict[str, Any]:
        """Return the shared part instances, keyed by field name."""
        return {name: vars(self)[name] for name in self.get_part_types() if name in vars(self)}

    def dump_options(self, mode: str = "python") -> dict[str, Any]:
        """Return the plugin's own options in pydantic's serialization `mode`, except sentinel defaults."""
        validated_options = vars(self)["_options"]
        sentinel_names = {name for name, value in validated_options if isinstance(value, sentinel)}
        return validated_options.model_dump(mode=mode, exclude=sentinel_names)

    def get_options(self) -> dict[str, Any]:
        """Return all options as JSON values, including those of the parts.

        Passing them to the class as keyword arguments constructs an equivalent plugin.
        """
        options = self.dump_options("json")
        for name, part in self.get_parts().items():
            forwarded_options = getattr(type(self), name).forwarded_options
            options[name] = {
                key: value for key, value in part.get_options().items() if key not in forwarded_options
            }
        return options

    def clone(self, seed: int) -> Self:
        """Return an unfitted copy that has the same options and the random seed `seed`."""
        plugin_copy = type(self)(**self.get_options())
        plugin_copy.seed = seed
        return plugin_copy

    def compute_cache_key(self) -> str:
        """Return the digest of the code, the options and the parts. Each `Path` is hashed by content."""
        return hash_values(
            compute_fingerprint(type(self)),
            _encode_option(self.dump_options()),
            {name: part.compute_cache_key() for name, part in self.get_parts().items()},
        )

    def get_state(self) -> dict[str, Any]:
        """Return the attributes that `build` and `fit` assigned, keyed by name, and the state's metadata."""
        non_state_names = {*self.get_option_schema().model_fields, *self.get_part_types(), "_options", "seed"}
        state = {name: value for name, value in vars(self).items() if name not in non_state_names}
        state[DECLARED_FIELDS_KEY] = sorted(self.list_fitted_names())
        return state if self.state_version == 1 else state | {STATE_VERSION_KEY: self.state_version}


def _encode_option(value: Any) -> Any:
    """Return the option `value` as JSON for a cache key, with the content digest in place of each path."""
    match value:
        case Path() if (path := expand_user_path(value)).exists():
            return {"content": hash_path(path)}
        case dict() | frozendict():
            return {"items": [_encode_option(pair) for pair in value.items()]}
        case set() | frozenset():
            return sorted(hash_values(_encode_option(item)) for item in value)
        case list() | tuple():
            return [_encode_option(item) for item in value]
    return to_jsonable_python(value, fallback=repr)
