"""Distinguish installed libraries from user code, and determine the versions of packages."""

import hashlib
import sys
import sysconfig
from codecs import BOM_UTF8
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

from ray_fair.core.stages import compute_digest

UNVERSIONED_PACKAGES = frozenset({"ray_fair", "torch", "numpy", "scipy"})
"""The built-in methods use these too, and no key contains their versions."""

_PACKAGE_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
_LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


@cache
def is_library_path(path: str) -> bool:
    """Return whether `path` belongs to Python, ray_fair, an installed package or generated code."""
    return (
        path.startswith("<")
        or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(Path(path).parts)
        or any(map(Path(path).is_relative_to, _LIBRARY_DIRECTORIES))
    )


def is_importing_library(frame: FrameType | None) -> bool:
    """Return whether `frame` runs on behalf of a library's import, with no user code in between."""
    while frame and is_library_path(frame.f_code.co_filename):
        is_module_body = frame.f_code.co_name == "<module>"
        if is_module_body and frame.f_globals.get("__name__") != "__main__":
            return True
        frame = frame.f_back
    return False


def is_installed(package: str) -> bool:
    """Return whether the top-level module `package` resolves to an installed library."""
    locations = _find_locations(package)
    return bool(locations) and is_library_path(str(locations[0]))


def get_package_version(package: str) -> str | None:
    """Return the version of the top-level module `package`, or None if it cannot be imported.

    For a package that can change in place, such as an editable one, this is a digest of its code.
    """
    if not (locations := _find_locations(package)):
        return None
    if is_library_path(str(locations[0])):
        distributions = list(metadata.distributions(name=package)) or [
            metadata.distribution(name) for name in _get_distribution_names(package)
        ]
        if distributions:
            return distributions[0].version
    paths = (
        path
        for location in locations
        for path in (location.rglob("*.py") if location.is_dir() else [location])
    )
    return compute_digest(sorted(hash_code(path.read_bytes()) for path in paths if path.is_file()))


def list_import_directories(packages: Iterable[str]) -> list[str]:
    """Return the entries of `sys.path` and the directories of `packages`, except libraries."""
    parents = [path.parent for package in packages for path in _find_locations(package)]
    directories = dict.fromkeys(str(path.resolve()) for path in [*map(Path, sys.path), *parents])
    return [directory for directory in directories if not is_library_path(directory)]


def hash_code(content: bytes) -> str:
    """Return the SHA-256 of source code, ignoring a byte order mark and CRLF line endings."""
    return hashlib.sha256(content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def _find_locations(package: str) -> list[Path]:
    spec = find_spec(package) if package.isidentifier() and package != "__main__" else None
    if spec is None:
        return []
    return [Path(location) for location in spec.submodule_search_locations or [spec.origin or ""]]


@cache
def _get_distribution_names(package: str) -> list[str]:
    return list(metadata.packages_distributions().get(package, ()))
