"""Static discovery of the user modules that a source file imports, directly or transitively."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from porelab.core.errors import InputError

LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
LIBRARY_ROOTS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[2])


@dataclass(frozen=True)
class UserModule:
    """The source of a user module, as it was read for hashing."""

    path: Path | None
    """None for a namespace package."""
    content: bytes
    search_locations: list[str] | None
    """None unless the module is a package."""


def is_library_path(path: str | Path) -> bool:
    """Return whether `path` belongs to the standard library, an installed distribution or porelab."""
    resolved = Path(path).resolve()
    in_library_root = any(resolved.is_relative_to(root) for root in LIBRARY_ROOTS)
    return in_library_root or not LIBRARY_DIRECTORY_NAMES.isdisjoint(Path(path).parts)


def is_library_spec(spec: ModuleSpec) -> bool:
    """Return whether `spec` describes a built-in module or one on a library path."""
    paths = [spec.origin] if spec.origin and spec.has_location else spec.submodule_search_locations or []
    return not paths or any(map(is_library_path, paths))


def read_module(path: Path | None, search_locations: Sequence[str] | None) -> UserModule:
    """Read the module at `path`, a package if it has `search_locations`. Raise `InputError` if it is unreadable."""
    try:
        content = path.read_bytes() if path else b""
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return UserModule(path, content, None if search_locations is None else list(search_locations))


def parse_module(module: UserModule) -> ast.Module:
    """Return the syntax tree of `module`, which is empty for an extension module or a namespace package.

    Raise `InputError` for a syntax error.
    """
    is_compiled = module.path and module.path.suffix in (".so", ".pyd", ".pyc")
    try:
        return ast.parse(b"" if is_compiled else module.content, str(module.path))
    except SyntaxError as error:
        raise InputError(f"{module.path}, line {error.lineno}: {error.msg}.") from None


def scan_modules(initial_modules: dict[str, UserModule], root: Path) -> dict[str, UserModule]:
    """Return `initial_modules` and all user modules that they import, by qualified name. No code is executed."""
    modules, pending_names, visited_names = dict(initial_modules), list(initial_modules), set(initial_modules)
    while pending_names:
        importer_name = pending_names.pop()
        for imported_name in _list_imports(importer_name, modules[importer_name]):
            parts = imported_name.split(".")
            for name in (".".join(parts[: index + 1]) for index in range(len(parts))):
                if name not in visited_names and (spec := _find_user_spec(name, modules, root)):
                    path = Path(spec.origin) if spec.origin else None
                    modules[name] = read_module(path, spec.submodule_search_locations)
                    pending_names.append(name)
                visited_names.add(name)
    return modules


def _find_user_spec(name: str, modules: dict[str, UserModule], root: Path) -> ModuleSpec | None:
    package_name, _, leaf_name = name.rpartition(".")
    if package_name:
        package = modules.get(package_name)
        return PathFinder.find_spec(leaf_name, package.search_locations or []) if package else None
    if not name or name in sys.stdlib_module_names:
        return None
    # Editable installations register finders. Those of porelab serve other jobs' code, and are skipped.
    finders = (finder for finder in sys.meta_path if not type(finder).__module__.startswith("porelab."))
    default_spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if default_spec and is_library_spec(default_spec):
        return None
    local_spec = PathFinder.find_spec(name, [str(root)])
    # A directory without `__init__.py` never shadows a regular module.
    if local_spec and (local_spec.origin or not (default_spec and default_spec.origin)):
        return local_spec
    return default_spec


def _list_imports(module_name: str, module: UserModule) -> Iterator[str]:
    """Yield the absolute name of everything that `module` may import, including names that are not modules."""
    package_name = module_name if module.search_locations is not None else module_name.rpartition(".")[0]
    for node in ast.walk(parse_module(module)):
        with suppress(ImportError):  # A relative import beyond the top-level package.
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module=name, names=aliases, level=level):
                    base_name = importlib.util.resolve_name("." * level + (name or ""), package_name)
                    yield from (f"{base_name}.{alias.name}" for alias in aliases)
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(literal_name)), *_],
                ):
                    yield importlib.util.resolve_name(literal_name, package_name)
                # `from package import *` imports the submodules that `__all__` lists.
                case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items) | ast.Tuple(elts=items)):
                    yield from (f"{module_name}.{item.value!s}" for item in items if isinstance(item, ast.Constant))
