"""Import a `MethodSource` from the bytes that were hashed, into a private set of modules."""

import builtins
import importlib
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from ray_fair.core.errors import RunError
from ray_fair.core.stages import compute_digest
from ray_fair.plugins.packages import UNVERSIONED_PACKAGES, get_package_version, is_library_path
from ray_fair.plugins.source import MethodSource, SourceFile

_SHARED_PACKAGES = UNVERSIONED_PACKAGES | {"torch_geometric"}
"""These stay imported even if they are editable installations."""

_imported_versions: dict[str, str] = {}


class SourceImporter:
    """The finder and loader of one `MethodSource`, and the owner of the modules that it imports.

    User modules are in `sys.modules` only inside `install`. A new importer therefore executes them
    again, and neither an outdated module nor a module-level variable carries over to another run.
    """

    def __init__(self, source: MethodSource) -> None:
        self._source = source
        self._package = f"own_{compute_digest([source.checksum, source.module])}"
        self._files = {f"{self._package}.{name}": file for name, file in source.files.items()}
        self._files[self._package] = SourceFile(self._package, b"")
        self._modules: dict[str, ModuleType] = {}
        self._initial_search_path = {*sys.path, *source.import_directories}

    @contextmanager
    def install(self) -> Iterator[None]:
        """Add this importer and its modules to the import system, and remove them on exit."""
        previous_modules = dict(sys.modules)
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            names = self._select_user_modules(sys.modules.keys() - previous_modules.keys())
            names |= self._modules.keys() & sys.modules.keys()
            self._modules = {name: sys.modules.pop(name) for name in names}
            sys.modules.update({n: previous_modules[n] for n in names & previous_modules.keys()})

    def import_module(self) -> ModuleType:
        """Import the method's module. Call this inside `install`; it extends `sys.path`.

        Raises:
            RunError: If a package has another version here than when the run was planned.
        """
        sys.path += [entry for entry in self._source.import_directories if entry not in sys.path]
        importlib.invalidate_caches()
        for package, version in self._source.versions.items():
            _check_version(package, version)
        # For modules that are imported by a computed name.
        sys.path += self._source.search_directories
        if not self._source.files:
            return importlib.import_module(self._source.module)
        return importlib.import_module(f"{self._package}.{self._source.module}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        origin = self._files[name].path
        is_package = origin.endswith("__init__.py") or not origin.endswith(".py")
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        if is_package:
            spec.submodule_search_locations = [origin.removesuffix("__init__.py")]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, content = self._files[module.__name__]
        code = decode_source(content)
        # Tracebacks read the source, and so does PyG for each MessagePassing class.
        linecache.cache[path] = len(content), None, code.splitlines(keepends=True), path
        module_builtins = {**vars(builtins), "__import__": self._import_name}
        vars(module).update(__file__=path, __builtins__=module_builtins)
        exec(compile(code, path, "exec"), vars(module))

    def _import_name(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top_level = name.partition(".")[0]
        private_name = f"{self._package}.{top_level}"
        if level or private_name not in self._files or self._is_shadowed(top_level):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[private_name]

    def _is_shadowed(self, name: str) -> bool:
        """Return whether a directory that the user added to `sys.path` has another such module."""
        known = self._initial_search_path.union(self._source.search_directories)
        spec = PathFinder.find_spec(name, [entry for entry in sys.path if entry not in known])
        path = Path(self._files[f"{self._package}.{name}"].path)
        return bool(spec and spec.origin and Path(spec.origin).resolve() != path)

    def _select_user_modules(self, new_names: set[str]) -> set[str]:
        """Return those of `new_names` that are in a new package of pure-Python user code."""
        packages = {name for name in new_names - _SHARED_PACKAGES if "." not in name}
        packages = {name for name in packages if _is_user_module(sys.modules[name])}
        names = {name for name in new_names if name.partition(".")[0] in packages}
        # An extension module cannot be initialized twice.
        packages -= {name.partition(".")[0] for name in names if _is_extension(sys.modules[name])}
        packages.add(self._package)
        return {name for name in new_names if name.partition(".")[0] in packages}


def _get_origin(module: ModuleType) -> str:
    """Return the file of `module`, the directory of a namespace package, or an empty string."""
    return getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")


def _is_user_module(module: ModuleType) -> bool:
    origin = _get_origin(module)
    return bool(origin) and not is_library_path(origin)


def _is_extension(module: ModuleType) -> bool:
    return _get_origin(module).endswith(tuple(EXTENSION_SUFFIXES))


def _check_version(package: str, expected: str) -> None:
    if package not in _imported_versions or package not in sys.modules:
        _imported_versions[package] = get_package_version(package) or "none"
    if (actual := _imported_versions[package]) != expected:
        raise RunError(
            f"The run was planned with {package} {expected}, but this process has {actual}."
            " Install the same version on every node, and restart Python after changing it."
        )
