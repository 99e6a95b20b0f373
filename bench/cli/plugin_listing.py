"""The output of `bench list`: every suite, dataset and plugin."""

import json
from collections.abc import Iterable
from pathlib import Path

from rich.padding import Padding
from rich.text import Text

from ..api.registry import KINDS, Registry
from ..config.suite import list_built_in_suites, load_suite
from ..data.resolver import DATASET_NAMES
from ..report.terminal import create_console


def print_plugin_listing(plugin_files: Iterable[Path]) -> bool:
    """Print all suites, datasets and plugins, including `plugin_files`; return whether every plugin loaded."""
    console, registry = create_console(), Registry(plugin_files)

    def print_indented(text: str | Text, indent: int) -> None:
        console.print(Padding(Text(text) if isinstance(text, str) else text, (0, 0, 0, indent), expand=False))

    console.print("Suites", style="bold underline")
    for name in list_built_in_suites():
        print_indented(Text.assemble((name, "bold"), f"  {load_suite(name).description}"), 2)
    console.print("\nData", style="bold underline")
    print_indented(", ".join(DATASET_NAMES), 2)
    for kind in KINDS:
        console.print(f"\n{kind.capitalize()}s", style="bold underline")
        for plugin in registry.list_plugins(kind):
            print_indented(Text.assemble((plugin.name, "bold"), f"  {plugin.get_summary()}"), 2)
            if plugin.paper:
                print_indented(f"Paper: {plugin.paper}", 6)
            for name, field in plugin.get_option_schema().model_fields.items():
                default = "(required)" if field.is_required() else json.dumps(field.default, default=str)
                print_indented(Text.assemble(f"{name} = {default}  ", (field.description or "", "dim")), 6)
            for name, part in plugin.get_part_types().items():
                print_indented(f"{name}: the part {part.name}", 6)
    load_errors = registry.package_errors | registry.file_errors
    for origin, reason in load_errors.items():
        console.print(f"\nplugin {origin} failed to load: {reason}", style="yellow", soft_wrap=True)
    return not load_errors
