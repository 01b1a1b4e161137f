"""Read and write JSON and arrays in a directory or bucket. A corrupt file reads as absent."""

import json
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem

from ray_fair.core.errors import InputError, StoreError
from ray_fair.core.paths import get_default_home, redact_credentials
from ray_fair.core.stages import Arrays, compute_digest
from ray_fair.storage.locations import create_store_error, is_filesystem_error, open_location

STORE_FORMAT = 1
_CORRUPT_FILE_ERRORS = (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile)
_COPY_BUFFER_BYTES = 16 * 2**20


class StoreFormatError(StoreError, InputError):
    """A file has a newer format than this version of ray_fair supports."""


class StoreFiles:
    """The files of a store, addressed by paths relative to its root.

    Every method raises `StoreError` if the disk or the bucket fails.

    Args:
        location: The store's directory or bucket URI.
        home: The directory whose `copies/` caches downloaded files.
    """

    def __init__(self, location: str, home: Path | None = None) -> None:
        self._location, self._home = location, home
        self._filesystem, self._root = open_location(location)
        self.is_remote = not isinstance(self._filesystem, LocalFileSystem)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the location, so that each node opens the store with its own credentials."""
        return StoreFiles, (self._location, self._home)

    def write_json(self, name: str, content: Any) -> None:
        """Write `content` atomically, with the format number and a checksum.

        Raises:
            StoreFormatError: If the file exists and has a newer format.
        """
        self._read_envelope(name, operation="written")
        normalized_content = json.loads(json.dumps(content))
        envelope = {
            "format": STORE_FORMAT,
            "checksum": compute_digest(normalized_content),
            "content": normalized_content,
        }
        with self._open_for_writing(name) as file:
            file.write(json.dumps(envelope).encode())

    def read_json(self, name: str) -> Any:
        """Return the file's content, or None if it is absent or corrupt.

        Raises:
            StoreFormatError: If the file has a newer format.
        """
        envelope = self._read_envelope(name, operation="read")
        content = envelope.get("content")
        return content if envelope.get("checksum") == compute_digest(content) else None

    def write_arrays(self, name: str, arrays: Arrays) -> None:
        """Write `arrays` atomically as an `.npz` archive."""
        with self._open_for_writing(name) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def read_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """Return the arrays of an `.npz` archive, or None if it is absent or corrupt."""
        # Reading a member to its end verifies its CRC.
        return self._read_archive(name, lambda file: dict(np.load(file, allow_pickle=False)))

    def has_valid_arrays(self, name: str) -> bool:
        """Return whether the archive exists and its CRCs match, without loading it into memory."""
        return bool(self._read_archive(name, lambda file: zipfile.ZipFile(file).testzip() is None))

    def upload_file(self, name: str, path: Path) -> None:
        """Copy the local file `path` to `name`."""
        with path.open("rb") as source, self._open_for_writing(name) as destination:
            shutil.copyfileobj(source, destination, _COPY_BUFFER_BYTES)

    def download_to_cache(self, name: str) -> Path | None:
        """Return the path of this node's cached copy of `name`, or None if `name` is absent.

        The file is downloaded again only if the stored version has changed.
        """
        cached_path = self._get_cache_path(name)
        version_path = Path(f"{cached_path}.stamp")
        operation = f"copied to {self._get_cache_path('')}"
        with self._convert_errors(operation), suppress(FileNotFoundError):
            version = self._filesystem.ukey(self._get_path(name))
            with FileLock(f"{cached_path}.lock"):
                is_cached = cached_path.exists() and version_path.exists()
                if not (is_cached and version_path.read_text() == version):
                    self._download_file(name, cached_path)
                    version_path.write_text(version)
            return cached_path
        return None

    def evict_from_cache(self, name: str) -> None:
        """Remove this node's cached copy of `name`, if there is one."""
        self._get_cache_path(name).unlink(missing_ok=True)

    def list_file_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file in `directory`, by file name."""
        path = self._get_path(directory)
        self._filesystem.invalidate_cache()
        with self._convert_errors("read"), self._ignore_if_absent(path):
            entries = self._filesystem.ls(path, detail=True)
            return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
        return {}

    def remove_file(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        path = self._get_path(name)
        with self._convert_errors("written"), self._ignore_if_absent(path):
            self._filesystem.rm_file(path)

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _get_cache_path(self, name: str) -> Path:
        # The driver's home directory may not exist on another node.
        home = self._home if self._home and self._home.is_dir() else get_default_home()
        return home / "copies" / compute_digest(self._location) / name

    def _read_envelope(self, name: str, operation: str) -> dict[str, Any]:
        """Return a file's top-level JSON object, which is empty if it is absent or unparsable."""
        data, envelope = b"", None
        with self._convert_errors(operation), suppress(FileNotFoundError):
            data = self._filesystem.cat_file(self._get_path(name))
        with suppress(ValueError):
            envelope = json.loads(data)
        if not isinstance(envelope, dict):
            return {}
        # This precedes the checksum, which a newer format may compute differently.
        file_format = envelope.get("format")
        if isinstance(file_format, int | float) and file_format > STORE_FORMAT:
            raise StoreFormatError(
                f"{name} in the store {redact_credentials(self._location)} has format "
                f"{file_format}, which is newer than format {STORE_FORMAT} of this version of "
                "ray_fair. Upgrade ray_fair, or set another location with --store."
            )
        return envelope

    def _read_archive[T](self, name: str, read_file: Callable[[IO[bytes]], T]) -> T | None:
        def read_path(path: Path | None) -> T | None:
            if path:
                with (
                    suppress(*_CORRUPT_FILE_ERRORS, OSError, RuntimeError),
                    path.open("rb") as file,
                ):
                    return read_file(file)
            return None

        if not self.is_remote:
            return read_path(Path(self._get_path(name)))
        cached_path = self.download_to_cache(name)
        result = read_path(cached_path)
        if cached_path and result in (None, False):
            # The stored file may be intact, and only the cached copy corrupt.
            self.evict_from_cache(name)
            return read_path(self.download_to_cache(name))
        return result

    def _download_file(self, name: str, path: Path) -> None:
        partial_path = Path(f"{path}.partial")
        try:
            with (
                self._filesystem.open(self._get_path(name)) as source,
                partial_path.open("wb") as destination,
            ):
                shutil.copyfileobj(source, destination, _COPY_BUFFER_BYTES)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)

    @contextmanager
    def _convert_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_filesystem_error(error):
                raise create_store_error(self._location, operation, error) from error
            raise

    @contextmanager
    def _ignore_if_absent(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError:
            # Arrow's GCS client raises a plain OSError for an absent path.
            if not self.is_remote or self._filesystem.exists(path):
                raise

    @contextmanager
    def _open_for_writing(self, name: str) -> Iterator[IO[bytes]]:
        # A bucket publishes an object atomically when it is closed; a directory needs a rename.
        written_name = name if self.is_remote else f"{name}.{uuid.uuid4().hex}.partial"
        with self._convert_errors("written"):
            if not self.is_remote:
                self._filesystem.makedirs(self._get_path(name).rpartition("/")[0], exist_ok=True)
            try:
                with self._filesystem.open(self._get_path(written_name), "wb") as file:
                    yield file
            except BaseException as error:
                # A bucket that rejected the write still has the previous object, which must stay.
                if not (self.is_remote and is_filesystem_error(error)):
                    self.remove_file(written_name)
                raise
            if written_name != name:
                self._filesystem.mv(self._get_path(written_name), self._get_path(name))
