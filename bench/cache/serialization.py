"""Serialization of fitted state as JSON and safetensors. Nothing is pickled, so loading executes no code."""

from collections import namedtuple
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import PluginError
from ..core.file_io import TENSORS_FILE, read_json, read_tensors, write_json, write_tensors
from .module_loading import get_portable_module_name

STATE_FILE = "state.json"
TypeFinder = Callable[[str, str], Any]
"""Returns the class with a stored module name and a qualified name, or None."""


class _ModuleWeights(dict[str, Tensor]):
    """The state dict of a stored module."""


class _StoredTuple:
    """The base class of a stored named tuple whose class has not been looked up yet."""

    type_name: tuple[str, str]


def save_state(directory: Path, state: dict[str, Any]) -> None:
    """Write `state` to `directory`. Raise `PluginError` if it contains a value of an unsupported type."""
    tensors: dict[str, Tensor] = {}

    def add_tensor(tensor: Tensor, key_path: str) -> str:
        name = key_path if key_path not in tensors else f"{key_path}#{len(tensors)}"
        tensors[name] = tensor
        return name

    def encode_value(value: Any, key_path: str) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                return {"tensor": add_tensor(value, key_path)}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": add_tensor(torch.from_numpy(value.copy()), key_path)}
            case nn.Module():
                weights = value.state_dict().items()
                return {"module": {key: add_tensor(tensor, f"{key_path}.{key}") for key, tensor in weights}}
            case list() | tuple():
                items = [encode_value(item, f"{key_path}.{index}") for index, item in enumerate(value)]
                if isinstance(value, tuple) and hasattr(value, "_fields"):
                    type_name = [get_portable_module_name(type(value).__module__), type(value).__qualname__]
                    return {"tuple": items, "fields": value._fields, "type": type_name}
                return {"list" if isinstance(value, list) else "tuple": items}
            case dict() | frozendict():
                pairs = [
                    [encode_value(key, key_path), encode_value(item, f"{key_path}.{key}")]
                    for key, item in value.items()
                ]
                return {"dict" if isinstance(value, dict) else "frozendict": pairs}
        raise PluginError(
            f"attribute '{key_path}' is a {type(value).__name__}, which cannot be saved; "
            "expected a tensor, numeric array, number, string, None, module, or a list, tuple or dict of those"
        )

    write_json(directory / STATE_FILE, {name: encode_value(value, name) for name, value in state.items()})
    write_tensors(directory / TENSORS_FILE, tensors)


def load_state(directory: Path, unfitted_state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the state saved in `directory`, with its tensors on `device`.

    Module weights are loaded into the modules at the same key paths in `unfitted_state`.
    """
    return restore_objects(read_state(directory, device), unfitted_state)


def read_state(directory: Path, device: torch.device) -> dict[str, Any]:
    """Return the state saved in `directory`, with its tensors on `device` and a state dict for each module."""
    tensors = read_tensors(directory / TENSORS_FILE)

    def decode_value(encoded_value: Any) -> Any:
        match encoded_value:
            case {"tensor": name}:
                return tensors[name].to(device)
            case {"array": name}:
                return tensors[name].numpy()
            case {"module": names}:
                return _ModuleWeights({key: tensors[name] for key, name in names.items()})
            case {"tuple": items, "fields": fields, "type": type_name}:
                bases = (namedtuple("StoredTuple", fields, rename=True), _StoredTuple)
                tuple_type: Any = type("StoredTuple", bases, {"type_name": tuple(type_name)})
                return tuple_type(*map(decode_value, items))
            case {"list": items} | {"tuple": items}:
                return (list if "list" in encoded_value else tuple)(map(decode_value, items))
            case {"dict": items} | {"frozendict": items}:
                pairs = [(decode_value(key), decode_value(item)) for key, item in items]
                return dict(pairs) if "dict" in encoded_value else frozendict(pairs)
        return encoded_value

    return {name: decode_value(value) for name, value in read_json(directory / STATE_FILE).items()}


def restore_objects(
    state: dict[str, Any], unfitted_state: dict[str, Any], find_type: TypeFinder | None = None
) -> dict[str, Any]:
    """Return `state` from `read_state` with its modules and the classes of its named tuples.

    Weights are loaded into the modules at the same key paths in `unfitted_state`. A named tuple whose class
    `find_type` does not find keeps only its field names.
    """

    def restore_value(value: Any, unfitted_value: Any, key_path: str) -> Any:
        match value:
            case dict() if isinstance(unfitted_value, nn.Module):
                try:
                    unfitted_value.load_state_dict(value)
                except RuntimeError as error:
                    raise PluginError(f"the stored weights do not match module '{key_path}': {error}") from None
                return unfitted_value
            case _ModuleWeights():
                raise PluginError(
                    f"module '{key_path}' must be created in build(), so that its weights can be loaded"
                )
            case dict() | frozendict():
                unfitted_items = unfitted_value if isinstance(unfitted_value, dict | frozendict) else {}
                items = {
                    restore_value(key, None, key_path): restore_value(
                        item, unfitted_items.get(key), f"{key_path}.{key}"
                    )
                    for key, item in value.items()
                }
                return items if isinstance(value, dict) else frozendict(items)
            case list() | tuple():
                unfitted_items = dict(
                    enumerate(unfitted_value if isinstance(unfitted_value, list | tuple) else ())
                )
                values = [
                    restore_value(item, unfitted_items.get(index), f"{key_path}.{index}")
                    for index, item in enumerate(value)
                ]
                if hasattr(value, "_fields"):
                    return _find_tuple_type(value, key_path, find_type)._make(values)
                return values if isinstance(value, list) else tuple(values)
        return value

    return {name: restore_value(value, unfitted_state.get(name), name) for name, value in state.items()}


def _find_tuple_type(value: Any, key_path: str, find_type: TypeFinder | None) -> Any:
    tuple_type = find_type(*value.type_name) if find_type and isinstance(value, _StoredTuple) else None
    if not (isinstance(tuple_type, type) and issubclass(tuple_type, tuple)):
        return type(value)
    if (fields := getattr(tuple_type, "_fields", ())) != value._fields:
        raise PluginError(
            f"the stored '{key_path}' has the fields {value._fields}, but {tuple_type.__name__} has {fields}"
        )
    return tuple_type


def iter_modules(state: Any) -> Iterator[nn.Module]:
    """Yield the modules in `state`, recursing into lists, tuples and dictionary values."""
    if isinstance(state, nn.Module):
        yield state
    elif isinstance(state, list | tuple | dict | frozendict):
        for item in state.values() if isinstance(state, dict | frozendict) else state:
            yield from iter_modules(item)
