"""An import hook that loads user modules from the bytes that were hashed into a run id."""

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from porelab.core.errors import RunError
from porelab.core.user_code.discovery import UserModule, is_library_spec


class SnapshotLoader(SourceFileLoader):
    """Compiles a module's hashed source.

    It bypasses the bytecode cache, which misses an edit that keeps the file's size and modification second.
    """

    def __init__(self, name: str, module: UserModule) -> None:
        super().__init__(name, str(module.path))
        self.content = module.content

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.content, self.path, "exec", dont_inherit=True)


class SnapshotFinder:
    """Serves `modules`, and rejects their imports of any other user module."""

    def __init__(self, modules: dict[str, UserModule], root: Path) -> None:
        self.modules, self.root = modules, root
        self.file_names = {str(module.path) for module in modules.values()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (module := self.modules.get(name)):
            self._reject_untracked_import(name, path)
            return None
        if not module.path:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = module.search_locations
            return spec
        loader = SnapshotLoader(name, module) if module.path.suffix == ".py" else None
        return importlib.util.spec_from_file_location(
            name, module.path, loader=loader, submodule_search_locations=module.search_locations
        )

    def _reject_untracked_import(self, name: str, path: Sequence[str] | None) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib", "_frozen_importlib")):
            frame = frame.f_back
        if not frame or frame.f_code.co_filename not in self.file_names or name in sys.stdlib_module_names:
            return
        spec = PathFinder.find_spec(name, path or [*sys.path, str(self.root)])
        if spec and not is_library_spec(spec):
            raise RunError(
                f"{frame.f_code.co_filename} imports the user module {name!r}, which is not part of the run id "
                f"because its name or directory is computed at run time. Add the statement `import {name}` (inside "
                f"`if TYPE_CHECKING:` is enough), and keep the module in {self.root} or on PYTHONPATH."
            )


def install_modules(modules: dict[str, UserModule], root: Path) -> None:
    """Make `modules` importable, replacing previously installed user modules and imported ones of the same name."""
    stale_names = set(modules)
    for finder in [finder for finder in sys.meta_path if isinstance(finder, SnapshotFinder)]:
        if finder.modules == modules:
            return
        sys.meta_path.remove(finder)
        stale_names.update(finder.modules)
    for name in [name for name in sys.modules if name.partition(".")[0] in stale_names]:
        del sys.modules[name]
    sys.meta_path.insert(0, SnapshotFinder(modules, root))
