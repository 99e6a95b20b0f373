"""Validates the keys of a suite that refer to methods and metrics, in which a misspelling has no effect."""

from collections.abc import Collection

from ..api.registry import Registry
from ..core.errors import InputError, format_unknown_name
from ..core.names import base_name
from ..results.estimates import METRICS_BY_KIND
from .suite import Suite


def list_spared_names(kind: str, label: str) -> set[str]:
    """Return the entries of `spared` that exclude the method of `kind` and `label` from aware attacks."""
    return {label, base_name(label), f"{kind}.{label}", f"{kind}s"}


def check_references(suite: Suite, registry: Registry) -> None:
    """Raise `InputError` if `spared`, `curves`, `gate` or `repeats` of `suite` contains an unknown name.

    A method is known if it is in `registry`, or if the run or one of its suite files lists it. A run may
    therefore omit methods that its suite refers to.
    """
    labels_by_kind = {kind: {*registry.list_names(kind)} for kind in METRICS_BY_KIND}
    for kind, label in suite.list_labels() | suite.file_labels:
        labels_by_kind[kind].add(label)
    spared_names = {
        name
        for kind in ("detector", "corrector")
        for label in labels_by_kind[kind]
        for name in list_spared_names(kind, label)
    }

    def check_names(key: str, category: str, names: Collection[str], known_names: Collection[str]) -> None:
        for name in names:
            if name not in known_names:
                raise InputError(
                    f"suite {suite.name}: {key}: {format_unknown_name(category, name, known_names)}"
                )

    check_names("spared", "method", suite.spared, spared_names)
    check_names("gate", "detector", [suite.gate] if suite.gate else [], labels_by_kind["detector"])
    check_names("repeats", "model", suite.repeats, labels_by_kind["model"])
    for curve in suite.curves:
        check_names("curves", "kind", [curve.kind], METRICS_BY_KIND)
        check_names("curves", f"{curve.kind} metric", curve.metrics, METRICS_BY_KIND[curve.kind])
        check_names("curves", curve.kind, curve.points, labels_by_kind[curve.kind])
