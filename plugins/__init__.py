"""The built-in plugins. They use only the public API of `bench`."""

import pkgutil
from importlib import import_module
from types import ModuleType

import bench


@bench.hookimpl
def bench_plugins() -> list[ModuleType]:
    """Return every module of the four plugin packages, so that adding a method takes one new file."""
    packages = [
        import_module(f".{name}", __name__) for name in ("models", "attacks", "detectors", "correctors")
    ]
    return [
        import_module(f".{module.name}", package.__name__)
        for package in packages
        for module in pkgutil.iter_modules(package.__path__)
    ]
