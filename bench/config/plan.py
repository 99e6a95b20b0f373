"""Resolves a suite's labels to plugins with validated options, before any computation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..api.attack import Attack
from ..api.component import Component
from ..api.interfaces import Corrector, Detector, Model
from ..api.registry import KINDS, Registry
from ..core.errors import InputError, format_exception, format_unknown_name
from ..core.mappings import merge_mappings
from ..core.names import NAME_PATTERN, base_name
from ..models.user_model import is_user_model
from ..results.reference_results import load_reference_results
from .references import check_references, list_spared_names
from .suite import Settings, Suite

OptionOverrides = Mapping[tuple[str, str], dict[str, Any]]


@dataclass(frozen=True)
class PluginFailure:
    """The reason that a method has no results."""

    status: Literal["failed", "skipped"]
    kind: str
    method: str
    reason: str
    traceback: str = ""


class Plan:
    """The configured plugins of a suite, and the failures of those that could not be created."""

    def __init__(
        self,
        suite: Suite,
        registry: Registry,
        overrides: Settings,
        selected_options: OptionOverrides | None = None,
    ) -> None:
        """Create the plugins of `suite` from `registry`, with `overrides` applied over `suite.set`.

        `selected_options` holds options for exact labels, which a variant does not inherit.
        """
        self.suite, self.registry, self.overrides, self.selected_options = (
            suite,
            registry,
            overrides,
            selected_options or {},
        )
        self.failures = [PluginFailure("failed", "plugin", *item) for item in registry.file_errors.items()]
        for key in ("weights", "mean", "std", "outputs"):
            if getattr(suite, key) and not is_user_model(suite.model):
                raise InputError(
                    f"--{key} needs --model FILE.py:FACTORY, timm:NAME or torchvision:NAME; "
                    f"got '{suite.model}', a model plugin that the suite trains"
                )
        self.model: Model | None = (
            None if is_user_model(suite.model) else self.create_plugin("model", suite.model)
        )
        attacks: dict[str, Attack] = self._create_plugins("attack", suite.attacks)
        self.attacks = {label: attack for label, attack in attacks.items() if attack.role != "aware"}
        self.aware_attacks = {label: attack for label, attack in attacks.items() if attack.role == "aware"}
        self.detectors: dict[str, Detector] = self._create_plugins("detector", suite.detectors)
        self.correctors: dict[str, Corrector] = self._create_plugins("corrector", suite.correctors)
        defended_labels = [label for label in suite.defended if label != suite.model]
        self.defended: dict[str, Model] = self._create_plugins("model", defended_labels)
        self.reference_results = load_reference_results(suite.published) if suite.published else None

    def get_attacked_methods(self) -> list[tuple[str, str]]:
        """Return the kind and label of each method that aware attacks are run against."""
        methods = (("detector", self.detectors), ("corrector", self.correctors))
        excluded_names = set(self.suite.spared)
        return [
            (kind, label)
            for kind, plugins in methods
            for label in plugins
            if not excluded_names & list_spared_names(kind, label)
        ]

    def create_plugin(self, kind: str, label: str) -> Any:
        """Return a new plugin of `kind` for `label`, configured with its options.

        A variant's options override its base plugin's, and `--set` overrides the suite's.
        """
        if not all(NAME_PATTERN.fullmatch(component) for component in label.split("@", 1)):
            raise InputError(f"'{label}' is not a valid {kind} name: expected NAME or NAME@VARIANT")
        plugin_class = self.registry.get_plugin(kind, base_name(label))
        option_layers = [
            self._collect_options(plugin_class, label, settings)
            for settings in (self.suite.set, self.overrides)
        ]
        plugin = plugin_class(
            **merge_mappings(merge_mappings(*option_layers), self.selected_options.get((kind, label), {}))
        )
        # Hash the source files now. If one were edited during the run, a key computed later would
        # identify results of the old code.
        plugin.compute_cache_key()
        return plugin

    def collect_overrides(self, kind: str, label: str) -> dict[str, Any]:
        """Return the nested options that `overrides` sets for the plugin `kind` and `label` and its parts."""
        return self._collect_options(self.registry.get_plugin(kind, base_name(label)), label, self.overrides)

    def _collect_options(self, plugin_class: type[Component], label: str, settings: Settings) -> dict[str, Any]:
        options: dict[str, Any] = {
            field: self._collect_options(part_class, part_class.name, settings)
            for field, part_class in plugin_class.get_part_types().items()
        }
        for name in (plugin_class.name, label):
            options = merge_mappings(options, settings.get(plugin_class.kind, {}).get(name, {}))
        return options

    def _create_plugins(self, kind: str, labels: list[str]) -> dict[str, Any]:
        load_errors = self.registry.file_errors | self.registry.package_errors
        plugins = {}
        for label in dict.fromkeys(labels):
            try:
                plugins[label] = self.create_plugin(kind, label)
            except InputError as error:
                # The label may name a plugin that failed to load, which must not abort the run.
                if not load_errors or base_name(label) in self.registry.list_names(kind):
                    raise
                reason = f"'{label}' may be in {' or '.join(load_errors)}, which did not load; {error}"
                self.failures.append(PluginFailure("failed", kind, label, reason))
            except Exception as error:
                self.failures.append(PluginFailure("failed", kind, label, format_exception(error)))
        return plugins

    def check_settings(self) -> None:
        """Validate every setting. Raise `InputError` if an override names a plugin that is not in the run."""
        check_references(self.suite, self.registry)
        failed_labels = {(failure.kind, failure.method) for failure in self.failures}
        for kind, label in _iter_setting_labels(self.suite.set):
            if (kind, label) not in failed_labels | self._list_active_labels():
                self.create_plugin(kind, label)
        for kind, label in _iter_setting_labels(self.overrides):
            if (kind, label) in failed_labels | self._list_active_labels():
                continue
            self.create_plugin(kind, label)
            raise InputError(f"--set {kind}.{label}: {kind} '{label}' is not in this run")

    def _list_active_labels(self) -> set[tuple[str, str]]:
        def iter_labels(label: str, plugin: Component) -> Iterator[tuple[str, str]]:
            yield from ((plugin.kind, label), (plugin.kind, plugin.name))
            for part in plugin.get_parts().values():
                yield from iter_labels(part.name, part)

        return {name for label, plugin in self.list_plugins() for name in iter_labels(label, plugin)}

    def list_plugins(self) -> list[tuple[str, Component]]:
        """Return the label and plugin of the model, attacks, detectors, correctors and defended models."""
        groups = (self.attacks, self.aware_attacks, self.detectors, self.correctors, self.defended)
        model = [(self.suite.model, self.model)] if self.model else []
        return [*model, *(item for group in groups for item in group.items())]

    def list_input_paths(self) -> list[Path]:
        """Return the suite's input files, the plugin files, and the values of the plugins' `Path` options."""
        option_paths = [path for _, plugin in self.list_plugins() for path in _iter_option_paths(plugin)]
        return [*self.suite.list_input_files(), *self.registry.files, *option_paths]

    def dump_resolved_suite(self) -> dict[str, Any]:
        """Return the suite as a JSON-compatible dict whose `set` holds every option, including defaults."""
        settings: Settings = {}
        for label, plugin in self.list_plugins():
            settings.setdefault(plugin.kind, {})[label] = plugin.get_options()
        return self.suite.model_dump(mode="json") | {"set": settings}


def _iter_option_paths(plugin: Component) -> Iterator[Path]:
    for name in plugin.get_option_schema().model_fields:
        value = getattr(plugin, name)
        items = value if isinstance(value, list | tuple | set) else [value]
        yield from (item for item in items if isinstance(item, Path))
    for part in plugin.get_parts().values():
        yield from _iter_option_paths(part)


def _iter_setting_labels(settings: Settings) -> Iterator[tuple[str, str]]:
    for kind, labels in settings.items():
        if kind not in KINDS:
            raise InputError(f"invalid setting: {format_unknown_name('kind', kind, KINDS)}")
        yield from ((kind, label) for label in labels)
