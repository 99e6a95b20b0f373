"""Digests of in-memory objects, such as a network that a user passes to `bench.run`."""

import copyreg
import uuid
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..core.hashing import hash_tensors, hash_values
from .fingerprint import compute_fingerprint, get_library_version, is_local_package
from .path_ownership import PROJECT_PACKAGES

_PICKLE_PROTOCOL = 4


def hash_object(root: Any) -> str:
    """Return the digest of the code and the state of `root`, which is traversed with the pickle protocol.

    An object that cannot be inspected gets a random digest on each call.
    """
    digests: dict[int, str] = {}
    visited_values = []  # keeps temporary objects alive, so that their ids are not reused

    def hash_member(value: Any) -> str:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return hash_values(repr(value))
        if isinstance(value, Tensor):
            return hash_tensors({"": value})
        if id(value) not in digests:
            visited_values.append(value)
            digests[id(value)] = f"cycle {len(visited_values)}"
            members = [hash_member(member) for member in _list_members(value)]
            is_unordered = type(value) in (set, frozenset)
            digests[id(value)] = hash_values(type(value).__name__, sorted(members) if is_unordered else members)
        return digests[id(value)]

    try:
        return hash_member(root)
    except Exception:
        return uuid.uuid4().hex


def _list_members(value: Any) -> list[Any]:
    """Return the objects that determine the behaviour of `value`."""
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    match value:
        case dict() if type(value) is dict:
            return list(value.items())
        case type() | FunctionType():
            return _identify_definition(value)
        case ModuleType() if not is_local_package(package := value.__name__.partition(".")[0]):
            return [value.__name__, get_library_version(package)]
        case nn.Module():
            # Hooks are keyed by serial numbers, which differ between equal networks.
            attributes = {
                name: list(item.values()) if "hooks" in name and isinstance(item, dict) else item
                for name, item in vars(value).items()
            }
            return [type(value), attributes]
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduction, str):  # the name of a global object
        return [getattr(value, "__module__", None), reduction, getattr(value, "__wrapped__", None)]
    # The fourth and fifth elements are iterators over the items of a list and of a dict.
    return [*reduction[:3], *(list(items or ()) for items in reduction[3:5])]


def _identify_definition(definition: Any) -> list[Any]:
    """Return the fingerprint of a user's class or function, or the name and version of a library's."""
    module_name, name = definition.__module__ or "", definition.__qualname__
    package = module_name.partition(".")[0]
    if package in ("", "__main__", *PROJECT_PACKAGES) or is_local_package(package):
        return [uuid.uuid4().hex if "<" in name else compute_fingerprint(definition)]
    cells = getattr(definition, "__closure__", None) if isinstance(definition, FunctionType) else None
    return [module_name, name, get_library_version(package), [cell.cell_contents for cell in cells or ()]]
