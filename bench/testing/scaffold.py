"""Generation of plugin source files from templates, for `bench new`."""

import keyword
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..core import storage
from ..core.errors import InputError
lazy from ..api.registry import Registry


def write_scaffold(name: str, kind: str, as_package: bool, output_directory: Path) -> str:
    """Write a plugin of `kind` called `name` to `output_directory`, and return the commands to run next.

    The plugin is an installable package with tests if `as_package`, and otherwise a single file. Raise
    `InputError` if `name` is invalid or in use, and `StorageError` if a file cannot be written.
    """
    name = name.removesuffix(".py")
    module_name = name.replace("-", "_").lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name) or keyword.iskeyword(module_name):
        raise InputError(
            f"invalid plugin name '{name}': it must contain only letters, digits, - and _, start with a "
            "letter, end with a letter or digit, and not be a Python keyword"
        )
    output_path = output_directory / (name if as_package else f"{module_name}.py")
    if output_path.exists(follow_symlinks=False):
        raise InputError(f"output path {output_path} exists already")
    unavailable_names = (*Registry().list_names(kind), "none", "clean", "worst-case")
    if name in unavailable_names or module_name in ("true", "false", "tensor"):
        raise InputError(f"plugin name '{name}' is reserved or already registered; choose another name")
    if as_package and find_spec(module_name):
        raise InputError(
            f"plugin name '{name}' conflicts with the installed module {module_name}; choose another name"
        )
    templates_by_path = {"": f"{kind}.py"}
    if as_package:
        templates_by_path = {
            f"src/{module_name}/__init__.py": f"{kind}.py",
            "pyproject.toml": "pyproject.toml",
            "tests/test_contract.py": "test_contract.py",
        }
    loader = PackageLoader(__package__, "templates")
    environment = Environment(loader=loader, undefined=StrictUndefined, keep_trailing_newline=True)
    template_variables = {
        "name": name,
        "module_name": module_name,
        "class_name": module_name.title().replace("_", ""),
        "kind": kind,
    }
    with storage.create_atomically(output_path) as staging_path:
        for path, template_name in templates_by_path.items():
            source = environment.get_template(f"{template_name}.j2").render(template_variables)
            storage.write_file(staging_path / path, source.encode())
    run_options = {
        "detector": f"--detectors {name},max-softmax --correctors none",
        "corrector": f"--correctors {name},runner-up --detectors none",
        "attack": f"--attacks {name},pgd --detectors kd,max-softmax --correctors none",
    }[kind]
    quoted_path = shlex.quote(str(output_path))
    commands = [f"bench check {quoted_path}", f"bench run --plugin {quoted_path} {run_options}"]
    if as_package:
        commands = [
            f"pip install -e {shlex.quote(f'{output_path}/')}",
            f"bench check {name}",
            f"bench run {run_options}",
        ]
    return f"Wrote {output_path}. Next:\n" + "\n".join(f"  {command}" for command in commands)
