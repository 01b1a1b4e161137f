"""Record the files, environment variables and packages that a user's code reads while it runs.

An input is named by an absolute path, `env:NAME` or `package:NAME`.
"""

import ast
import inspect
import os
import sys
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import decode_source, source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from ray_fair.core.paths import compute_file_sha256
from ray_fair.core.stages import compute_digest
from ray_fair.plugins.audit_events import GETENV_EVENT, SAVE_EVENT, raise_audit_events
from ray_fair.plugins.literals import list_strings, list_variable_names, remove_main_blocks
from ray_fair.plugins.packages import (
    UNVERSIONED_PACKAGES,
    get_package_version,
    is_importing_library,
    is_installed,
    is_library_path,
)
from ray_fair.plugins.source import MethodSource, list_imports

ABSENT = "absent"
"""The checksum of an input that does not exist or cannot be read."""

_VARIABLE_PREFIX, _PACKAGE_PREFIX = "env:", "package:"
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_SCHEDULER_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "RAY_", "SLURM_")
"""These differ between the driver and its workers."""
_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".txt", ".csv", ".npy", ".npz", ".pt", ".pth")
_PATH_EVENTS = frozenset({"os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"})
"""These create or delete paths. `tempfile.mkdtemp` raises `os.mkdir`."""
_AUDIT_EVENTS = _PATH_EVENTS | {"open", "os.listdir", "os.scandir", SAVE_EVENT, GETENV_EVENT}
_MAX_PATH_LENGTH = 1024
_TIMESTAMP_RESOLUTION_SECONDS = 2

_recorders: list[InputRecorder] = []


def compute_checksum(name: str, environment: Mapping[str, str | None] = os.environ) -> str:
    """Return the current checksum of the input `name`. That of a directory covers its listing."""
    if name.startswith(_VARIABLE_PREFIX):
        value = environment.get(name.removeprefix(_VARIABLE_PREFIX))
        return ABSENT if value is None else compute_digest(value)
    if name.startswith(_PACKAGE_PREFIX):
        return get_package_version(name.removeprefix(_PACKAGE_PREFIX)) or ABSENT
    path = Path(name)
    with suppress(OSError):
        if path.is_dir():
            return compute_digest(
                sorted({entry.name for entry in path.iterdir()} - {"__pycache__"})
            )
        if path.is_file():
            status = path.stat()
            # A second write may leave the timestamps of a recently written file unchanged.
            if time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:
                return compute_file_sha256(path)
            return _hash_file(path, status.st_ino, status.st_size, status.st_ctime_ns)
    return ABSENT


class InputRecorder:
    """Collects the inputs of the user code in one pack."""

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}
        self._environment: dict[str, str | None] = dict(os.environ)
        self._variable_names: set[str] = set()
        self._real_paths: dict[str, Path] = {}
        self._written_files: set[Path] = set()
        self._output_roots: set[Path] = set()
        self._start_time = time.time()
        self._ignored_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._hashing_threads: set[threading.Thread] = set()
        self._mentioned_paths: set[str] = set()
        self._hashed_paths: set[str] = set()
        self._directories: set[str] = set()
        self.is_enabled = False

    def add_method(self, source: MethodSource, keywords: Mapping[str, Any]) -> None:
        """Add the inputs that the code and the keyword arguments of a method mention."""
        self._environment.update(source.environment)
        self._directories.update(source.search_directories)
        self._hashed_paths.update(file.path for file in source.files.values())
        self._add_mentioned_paths(value for value in keywords.values() if isinstance(value, str))
        for file in source.files.values():
            self._scan_code(_parse_code(file.content))

    def handle_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Record the audit event `event`, which was raised in `frame`."""
        thread = threading.current_thread()
        if thread in self._ignored_threads | self._hashing_threads:
            return
        # `shutil.rmtree` has its own event, and names entries relative to a file descriptor.
        if isinstance(arguments[0], int) or frame.f_code.co_name.startswith("_rmtree_"):
            return
        self._hashing_threads.add(thread)
        try:
            if event == GETENV_EVENT:
                self._add_variable(arguments[0])
            elif event in _PATH_EVENTS:
                self._handle_path_event(event, arguments)
            else:
                self._handle_access_event(event, arguments, frame)
        finally:
            self._hashing_threads.remove(thread)

    def get_checksums(self) -> dict[str, str]:
        """Return the checksum of each input, by name. The code's own outputs are omitted."""
        outputs = {name for name in self._real_paths if self._is_changed_output(name)}
        # Native code raises no audit event when it writes a file.
        outputs |= set(filter(self._is_modified, self._mentioned_paths))
        unchanged = {path for name, path in self._real_paths.items() if name not in outputs}
        written = (self._written_files - unchanged) | self._output_roots
        directories = {path.parent for path in written}
        outputs |= {name for name, path in self._real_paths.items() if path in directories}
        omitted = outputs | self._hashed_paths
        return {name: checksum for name, checksum in self._checksums.items() if name not in omitted}

    def get_named_variables(self) -> dict[str, str | None]:
        """Return the initial value of each environment variable that the code names, or None."""
        names = {n for n in self._variable_names if not n.startswith(_SCHEDULER_VARIABLES)}
        return {name: self._environment.get(name) for name in names}

    def _handle_path_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        # The last argument is `dir_fd`.
        if arguments[-1] not in (None, -1):
            return
        for target in arguments[: 2 if event == "os.rename" else 1]:
            path = Path(os.fsdecode(target)).absolute()
            # `mkdir` raises its event for an existing directory too, which may contain inputs.
            if event != "os.mkdir" or not os.path.lexists(path):
                self._output_roots.add(path.parent.resolve() / path.name)

    def _handle_access_event(
        self, event: str, arguments: tuple[Any, ...], frame: FrameType
    ) -> None:
        path = str(Path(os.fsdecode(arguments[0] or ".")).absolute())
        with suppress(ValueError):
            path = source_from_cache(path)
        if is_library_path(path) or _is_system_path(path) or "__pycache__" in path:
            return
        flags = {SAVE_EVENT: os.O_WRONLY, "open": arguments[-1]}.get(event, os.O_RDONLY)
        is_write = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        # `tempfile` passes the directory of a new file to `open`.
        if is_write and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for long names)
            return
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        is_module_search = frame.f_globals.get("__name__", "").startswith("importlib")
        if is_read and not ((event != "open" and is_module_search) or is_importing_library(frame)):
            self._add_opened_path(path)
        if is_write:
            self._written_files.add(Path(path).resolve())

    def _is_output(self, real_path: Path) -> bool:
        return real_path in self._written_files or not self._output_roots.isdisjoint(
            (real_path, *real_path.parents)
        )

    def _is_changed_output(self, name: str) -> bool:
        """A file that is read first and rewritten with the same content remains an input."""
        return self._is_output(self._real_paths[name]) and (
            name in self._mentioned_paths
            or self._checksums[name] == ABSENT
            or self._checksums[name] != compute_checksum(name)
        )

    def _add_opened_path(self, path: str) -> None:
        real_path = Path(path).resolve()
        is_first_read = path in self._mentioned_paths or path not in self._checksums
        if is_first_read and self._is_modified(path) and zipfile.is_zipfile(path):
            # `torch.jit.save` writes from native code.
            self._written_files.add(real_path)
        if self._is_output(real_path):
            return
        self._mentioned_paths.discard(path)
        if path in self._checksums:
            return
        self._add_path(path)
        if path.endswith(".py"):
            with suppress(OSError, SyntaxError, ValueError):
                tree = _parse_code(Path(path).read_bytes())
                self._directories.add(str(Path(path).parent))
                self._scan_code(tree)
                for package in {parts[0] for parts in list_imports(tree)} - UNVERSIONED_PACKAGES:
                    if is_installed(package):
                        self._add_input(_PACKAGE_PREFIX + package)

    def _scan_code(self, tree: ast.AST) -> None:
        """Add the inputs that raise no audit event, as far as string literals name them."""
        strings = set(list_strings(tree))
        self._add_mentioned_paths(strings)
        for variable in list_variable_names(tree):
            self._add_variable(variable)
        # The code may pass such a string to a function that reads the variable.
        self._variable_names |= strings & self._environment.keys()

    def _add_variable(self, name: str) -> None:
        self._variable_names.add(name)
        if not name.startswith(_SCHEDULER_VARIABLES):
            self._add_input(_VARIABLE_PREFIX + name)

    def _add_mentioned_paths(self, strings: Iterable[str]) -> None:
        """Native libraries may read these files, or the code may only test whether they exist."""
        for string in {s for s in strings if len(s) < _MAX_PATH_LENGTH and s.isprintable()}:
            for path in {Path(directory, string) for directory in self._directories}:
                if _is_system_path(str(path)):
                    continue
                is_file = os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for long names)
                is_candidate = is_file or path.suffix in _DATA_SUFFIXES
                if is_candidate and str(path) not in self._checksums:
                    self._mentioned_paths.add(str(path))
                    self._add_path(str(path))

    def _add_path(self, path: str) -> None:
        self._add_input(path)
        self._real_paths[path] = Path(path).resolve()

    def _add_input(self, name: str) -> None:
        if name not in self._checksums:
            self._checksums[name] = compute_checksum(name, self._environment)

    def _is_modified(self, path: str) -> bool:
        with suppress(OSError):
            return Path(path).stat().st_mtime > self._start_time
        return False


@contextmanager
def record_inputs() -> Iterator[InputRecorder]:
    """Yield a recorder for the inputs of all user code that runs inside the block."""
    _recorders.append(InputRecorder())
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def register_method(source: MethodSource, keywords: Mapping[str, Any]) -> None:
    """Pass a method to the current recorder, if there is one."""
    if _recorders:
        _recorders[-1].add_method(source, keywords)


@contextmanager
def audit_file_access() -> Iterator[None]:
    """Pass the file accesses inside the block to the current recorder, if there is one."""
    if not _recorders:
        yield
        return
    _install_audit_hook()
    _recorders[-1].is_enabled = True
    try:
        with raise_audit_events():
            yield
    finally:
        _recorders[-1].is_enabled = False


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so it is added once, and only if user code runs."""

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDIT_EVENTS and _recorders and _recorders[-1].is_enabled:
            frame = inspect.currentframe()
            if frame and frame.f_back:
                _recorders[-1].handle_event(event, arguments, frame.f_back)

    sys.addaudithook(handle_event)


@lru_cache(maxsize=4096)
def _hash_file(path: Path, *version: int) -> str:
    return compute_file_sha256(path)


def _parse_code(content: bytes) -> ast.AST:
    return remove_main_blocks(ast.parse(decode_source(content)))


def _is_system_path(path: str) -> bool:
    return path.startswith(_SYSTEM_DIRECTORIES) and not path.startswith("/dev/shm/")
