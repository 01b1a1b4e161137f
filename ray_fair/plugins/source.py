"""Read and hash the code that `file.py:name` or `package.module:name` refers to."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import get_absolute_path
from ray_fair.core.registry import Params
from ray_fair.core.stages import compute_digest
from ray_fair.plugins.packages import (
    UNVERSIONED_PACKAGES,
    get_package_version,
    hash_code,
    is_installed,
    list_import_directories,
)

_MAX_SUGGESTED_FILES = 50


class SourceFile(NamedTuple):
    path: str
    content: bytes


class MethodSource(Params):
    """A snapshot of a user's code. Excluded fields are not hashed, so no key contains a path."""

    name: str
    """The name of the class or function."""
    checksum: str
    versions: dict[str, str]
    """The version of each imported package that is not part of `files`."""
    module: str = Field(exclude=True)
    files: dict[str, SourceFile] = Field(exclude=True)
    """The file and the project files that it imports, by module name. Empty for a package."""
    working_directory: str = Field(exclude=True)
    """The working directory of the process that planned the run."""
    import_directories: list[str] = Field(exclude=True)
    """The directories outside the libraries from which that process imports modules."""
    environment: dict[str, str | None] = Field(default_factory=dict, exclude=True, repr=False)
    """That process's values of the variables that the code names. They may be secrets."""

    @property
    def location(self) -> str:
        """The absolute path of the file, or the module name of a package."""
        return self.files[self.module].path if self.files else self.module

    @property
    def search_directories(self) -> list[str]:
        """The directory of the file, if there is one, and the working directory."""
        if not self.files:
            return [self.working_directory]
        return [str(Path(self.location).parent), self.working_directory]


def read_source(location: str, name: str, base: Path | None) -> MethodSource:
    """Read a method's code without executing it.

    Args:
        location: The path of a Python file, or a dotted module name.
        name: The name of the class or function.
        base: The directory that a relative path starts from. None means the working directory.

    Raises:
        InputError: If the file or package does not exist, or a file is not valid Python.
    """
    if location.endswith(".py"):
        return _read_file_source(get_absolute_path(location, base), name, base)
    package = location.partition(".")[0]
    if version := get_package_version(package):
        return MethodSource(
            name=name,
            checksum=location,
            versions={package: version},
            module=location,
            files={},
            working_directory=str(Path.cwd()),
            import_directories=list_import_directories([package]),
        )
    if path := _find_modules(get_absolute_path(".", base), location.split(".")).get(location):
        return _read_file_source(path, name, base)
    raise InputError(f"no package {package} is installed. For a file, write FILE.py:{name}.")


def list_imports(tree: ast.AST, package: Sequence[str] = ()) -> Iterator[list[str]]:
    """Yield the parts of each imported name that may be a module of a user or of a third party.

    Args:
        tree: The syntax tree of a file. Imports inside functions are included.
        package: The parts of the package name that relative imports start from.
    """
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = package[: len(package) + 1 - node.level] if node.level else ()
            module_parts = node.module.split(".") if node.module else ()
            names = [[*prefix, *module_parts, alias.name] for alias in node.names]
        for parts in names:
            if parts[0] != "ray_fair" and parts[0] not in sys.stdlib_module_names:
                yield parts


def _read_file_source(path: Path, name: str, base: Path | None) -> MethodSource:
    if not path.is_file():
        siblings = [other.name for other in path.parent.glob("*.py")][:_MAX_SUGGESTED_FILES]
        raise InputError(f"there is no file {path}. {suggest_name(path.name, siblings)}".strip())
    collector = _FileCollector(path, [get_absolute_path(".", base), Path.cwd()])
    module, files = collector.module, collector.files
    checksums = {"" if key == module else key: hash_code(f.content) for key, f in files.items()}
    packages = collector.imported_packages - files.keys() - UNVERSIONED_PACKAGES
    return MethodSource(
        name=name,
        checksum=compute_digest(checksums),
        versions={key: version for key in packages if (version := get_package_version(key))},
        module=module,
        files=files,
        working_directory=str(Path.cwd()),
        import_directories=list_import_directories(sorted(packages)),
    )


class _FileCollector:
    """Reads the file at `path` and, transitively, the project files that it imports."""

    def __init__(self, path: Path, project_roots: Sequence[Path]) -> None:
        self._path, self._project_roots = path, project_roots
        self.files: dict[str, SourceFile] = {}
        self.imported_packages: set[str] = set()
        # `from ..common import x` requires that the file is imported as a submodule of a package.
        nodes = ast.walk(_parse_file(path)[1])
        levels = [node.level - 1 for node in nodes if isinstance(node, ast.ImportFrom)]
        root = path.parents[min(max([0, *levels]), len(path.parents) - 1)]
        package = path.parent.relative_to(root).parts
        self.module = ".".join([*package, re.sub(r"\W", "_", path.stem)])
        self._visit(self.module, path, root)
        for length in range(1, len(package) + 1):
            directory = root.joinpath(*package[:length])
            self._visit(".".join(package[:length]), _find_file(directory) or directory, root)

    def _visit(self, module: str, path: Path, root: Path) -> None:
        if module in self.files:
            return
        content, tree = _parse_file(path)
        self.files[module] = SourceFile(str(path), content)
        for parts in list_imports(tree, path.parent.relative_to(root).parts):
            self.imported_packages.add(parts[0])
            for candidate_root in self._list_roots(parts[0], root):
                if modules := _find_modules(candidate_root, parts):
                    for other_module, other_path in modules.items():
                        self._visit(other_module, other_path, candidate_root)
                    break

    def _list_roots(self, package: str, importer_root: Path) -> Iterator[Path]:
        """Yield the directories that may contain `package`, in order of precedence."""
        yield importer_root
        yield self._path.parent
        if not is_installed(package):
            yield from (parent.parent for parent in self._path.parents if parent.name == package)
            yield from self._project_roots


def _parse_file(path: Path) -> tuple[bytes, ast.AST]:
    """Return the content and the syntax tree of `path`. Both are empty for a namespace package."""
    try:
        content = path.read_bytes() if path.is_file() else b""
        return content, ast.parse(decode_source(content), path)
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno or 1}: {error.msg}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _find_modules(root: Path, parts: Sequence[str]) -> dict[str, Path]:
    """Return the path of each module below `root` that importing `parts` executes, by name.

    A namespace package is included only if it contains one of the files.
    """
    modules: dict[str, Path] = {}
    namespaces: dict[str, Path] = {}
    for length in range(1, len(parts) + 1):
        name, stem = ".".join(parts[:length]), root.joinpath(*parts[:length])
        if path := _find_file(stem):
            modules |= {**namespaces, name: path}
        else:
            namespaces[name] = stem
    return modules


def _find_file(stem: Path) -> Path | None:
    candidates = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
    return next((path for path in candidates if path.is_file()), None)
