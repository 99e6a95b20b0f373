"""Operations on nested dictionaries."""

from collections.abc import Mapping
from typing import Any


def merge_mappings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, merging recursively where both values are dictionaries."""
    nested_keys = (
        key for key in overrides if isinstance(base.get(key), dict) and isinstance(overrides[key], dict)
    )
    return {**base, **overrides, **{key: merge_mappings(base[key], overrides[key]) for key in nested_keys}}
