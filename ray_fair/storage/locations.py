"""Open the directory or bucket of a store, and convert its failures to actionable errors."""

import errno
import socket
from functools import cache
from typing import Any
from urllib.parse import parse_qs, urlsplit

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from ray_fair.core.errors import InputError, StoreError
from ray_fair.core.paths import redact_credentials

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_CREDENTIALS_BY_SCHEME = {
    "s3": "an instance role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "a service account, or GOOGLE_APPLICATION_CREDENTIALS",
}
_GCS_RETRY_LIMIT_SECONDS = 15
"""Arrow's default is 15 minutes, and it also retries a request that has no credentials."""


@cache
def open_location(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `location`, a path or URI, and the store's root path in it.

    Raises:
        InputError: If the URI is malformed, has an unknown scheme or contains a password, or if
            this node has no credentials for a `gs://` URI.
    """
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalFileSystem(), location
    try:
        if scheme not in _CREDENTIALS_BY_SCHEME:
            return fsspec.url_to_fs(location)
        if "@" in urlsplit(location).netloc:
            raise ValueError(f"logs would show its password. Use {_CREDENTIALS_BY_SCHEME[scheme]}.")
        # pyarrow is a dependency of Ray, so these buckets need no additional package.
        from pyarrow.fs import FileSystem

        filesystem, root = _open_gcs(location) if scheme == "gs" else FileSystem.from_uri(location)
    except OSError as error:
        raise InputError(str(create_store_error(location, "opened", error))) from None
    except (ImportError, ValueError) as error:
        raise InputError(
            f"The store {redact_credentials(location)} cannot be opened: {error}"
        ) from None
    return ArrowFSWrapper(filesystem, skip_instance_cache=True), root.rstrip("/")


def is_filesystem_error(error: BaseException) -> bool:
    """Return whether a disk or bucket raised `error`. Not all of Arrow's errors are `OSError`s."""
    return isinstance(error, OSError) or type(error).__module__.startswith("pyarrow.")


def create_store_error(location: str, operation: str, error: Exception) -> StoreError:
    """Return a `StoreError` that names the host, the cause and a fix.

    Args:
        location: The store's path or URI.
        operation: The failed operation as a past participle, such as "read" or "written".
        error: The file system's exception.
    """
    if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
        hint = "Free some space and run the command again; `ray-fair cache` shows what is stored."
    elif credentials := _CREDENTIALS_BY_SCHEME.get(location.partition("://")[0]):
        hint = f"The bucket must exist, and every node needs {credentials}."
    else:
        hint = "Check its path and permissions, or set another location with --store."
    cause = " ".join((getattr(error, "strerror", None) or str(error)).split()).strip(". ")
    return StoreError(
        f"The store {redact_credentials(location)} cannot be {operation} on "
        f"{socket.gethostname()}: {cause}. {hint}"
    )


def _open_gcs(uri: str) -> tuple[Any, str]:
    """Open a `gs://` URI with Arrow, and verify that this node can obtain an access token.

    Arrow can report a missing token as "not found", so the store would otherwise appear empty.
    """
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem

    filesystem, root = FileSystem.from_uri(_add_retry_limit(uri))
    try:
        filesystem.open_input_file(f"{root.rstrip('/')}/live/credentials.probe").close()
    except (OSError, ArrowException) as error:
        if "OAuth2 access token" in str(error):
            cause = str(error).partition("error message was: ")[2].partition(" error_info=")[0]
            raise PermissionError(f"no usable Google credentials were found ({cause})") from None
    return filesystem, root


def _add_retry_limit(uri: str) -> str:
    query = urlsplit(uri).query
    if "retry_limit_seconds" in parse_qs(query):
        return uri
    return f"{uri}{'&' if query else '?'}retry_limit_seconds={_GCS_RETRY_LIMIT_SECONDS}"
