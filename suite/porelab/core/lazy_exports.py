"""Lazy exports: a package's public names, imported on first access."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, exports: Mapping[str, str]) -> Callable[[str], Any]:
    """Return the module-level `__getattr__` of `package`.

    `exports` maps each public name to `module:attribute`, or to a bare module name, relative to `package`.
    """

    def resolve_export(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module_name, _, attribute = exports[name].partition(":")
        module = import_module(f"{package}.{module_name}")
        return getattr(module, attribute) if attribute else module

    return resolve_export
