"""Lookup and import of user code that is referenced as `file.py:name` or `package.module:name`."""

import ast
import hashlib
import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from porelab.core.errors import InputError, RunError, suggest_name
from porelab.core.files import hash_file, hash_value
from porelab.core.specs.base import Source
from porelab.core.user_code.discovery import UserModule, is_library_path, parse_module, read_module, scan_modules
from porelab.core.user_code.importer import install_modules

# A file gets a reserved module name, since "model.py" or "test.py" may shadow another module.
FILE_MODULE_NAME = "porelab_own"


def find_user_code(reference: str, job_directory: Path) -> Source:
    """Return the `Source` for `reference`, without executing it. Raise `InputError` if it cannot be resolved.

    `job_directory` is searched before `sys.path`.
    """
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name.isidentifier():
        raise InputError(f'{reference!r} must have the form "file.py:name" or "package.module:name".')
    importlib.invalidate_caches()
    if module_name.endswith(".py"):
        path = (job_directory / module_name).resolve()
    else:
        path = _find_module_file(module_name, job_directory)
    tree = parse_module(read_module(path, None))
    defined_names = {getattr(node, field, None) or "" for node in ast.walk(tree) for field in ("name", "asname", "id")}
    if name not in defined_names:
        top_level_names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        raise InputError(f"{path} does not define {name!r}. {suggest_name(name, top_level_names)}")
    _, modules = _scan_reference(module_name, path)
    return Source(name=reference, location=str(path), digest=_compute_digest(path, name, modules))


def load_user_code(source: Source, accept_format_1_digest: bool = False) -> Any:
    """Import and return the object that `source` names. Raise `RunError` if its files differ from `source.digest`.

    Runs in stores of format 1 have a digest that covers the named file alone; `accept_format_1_digest` allows it.
    """
    module_name, _, name = source.name.rpartition(":")
    path = Path(source.location)
    message = (
        f"{path} or a module that it imports changed after the job was started. "
        "Start the job again to run the new code."
    )
    importlib.invalidate_caches()
    try:
        root, modules = _scan_reference(module_name, path)
    except InputError as error:
        raise RunError(f"{message} {error}") from None
    accepted_digests = [_compute_digest(path, name, modules)]
    if accept_format_1_digest:
        accepted_digests.append(_compute_digest(path, name, {}))
    if source.digest not in accepted_digests:
        raise RunError(message)
    install_modules(modules, root)
    return getattr(importlib.import_module(FILE_MODULE_NAME if module_name.endswith(".py") else module_name), name)


def _scan_reference(module_name: str, path: Path) -> tuple[Path, dict[str, UserModule]]:
    """Return the import root of `module_name`, whose file is `path`, and the user modules that importing it loads."""
    if module_name.endswith(".py"):
        # As a package, so that the file's relative imports find its siblings.
        return path.parent, scan_modules({FILE_MODULE_NAME: read_module(path, [str(path.parent)])}, path.parent)
    parts, is_package = module_name.split("."), path.name == "__init__.py"
    modules = {module_name: read_module(path, [str(path.parent)] if is_package else None)}
    directory = path.parent.parent if is_package else path.parent
    for part_count in range(len(parts) - 1, 0, -1):
        initializer = directory / "__init__.py"
        package = read_module(initializer if initializer.exists() else None, [str(directory)])
        modules[".".join(parts[:part_count])] = package
        directory = directory.parent
    return directory, {} if is_library_path(path) else scan_modules(modules, directory)


def _compute_digest(path: Path, name: str, modules: dict[str, UserModule]) -> str:
    """Hash the file at `path`, the attribute `name` and, only if there are any, the other non-empty `modules`."""
    import_digests = {
        module_name: hashlib.sha256(module.content).hexdigest()
        for module_name, module in modules.items()
        if module.content and module.path != path
    }
    return hash_value([hash_file(path), name, *filter(None, [import_digests])])


def _find_module_file(module_name: str, job_directory: Path) -> Path:
    search_paths, origin = [str(job_directory.resolve()), *sys.path], None
    for part in module_name.split("."):
        spec = PathFinder.find_spec(part, search_paths)
        search_paths, origin = (list(spec.submodule_search_locations or []), spec.origin) if spec else ([], None)
    if not origin:
        raise InputError(f"There is no module {module_name!r} in the job file's directory or on Python's path.")
    return Path(origin).resolve()
