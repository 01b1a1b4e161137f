"""File system locations. Paths are made absolute once, before any worker receives them."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from ray_fair.core.errors import InputError

PathArgument = str | Path | None
DEFAULT_HOME = "~/.ray_fair"

_METHOD_SUFFIX = re.compile(r"(?<=\.py):\w+$")
_URI = re.compile(r"[\w+.-]+://\S*[^\s.,:)'\"]")
_URI_PARAMETERS = re.compile(r"[?;#][\w.%-]+=.*", re.DOTALL)
_MIN_SECRET_LENGTH = 4


def get_absolute_path(path: str | Path, base: Path | None = None) -> Path:
    """Resolve `path` against `base`, which defaults to the working directory."""
    # Unlike Path.expanduser, this does not raise for a name such as `~data`.
    return ((base or Path.cwd()) / os.path.expanduser(path)).resolve()  # noqa: PTH111


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_default_home() -> Path:
    """Return `$RAY_FAIR_HOME`, or else the default home directory."""
    return get_absolute_path(os.environ.get("RAY_FAIR_HOME") or DEFAULT_HOME)


def get_database_uri(home: Path) -> str:
    """Return the URI of the SQLite database in the directory `home`."""
    return f"sqlite:///{quote(str(home / 'mlflow.db'), safe='/ ')}"


def get_file_path(value: object) -> Path | None:
    """Return the path in `/directory/file` or `/directory/file.py:Name`, else None."""
    if isinstance(value, str) and value.startswith("/"):
        return Path(_METHOD_SUFFIX.sub("", value))
    return None


def get_distinct_labels(values: Iterable[object]) -> dict[str, str]:
    """Label the absolute paths among `values` whose file or class names collide.

    Returns:
        For each such value, its path relative to the colliding values' common directory, such as
        `2019/graph.yaml`, or `Net (a/model.py)` for a user's method. Other values are omitted.
    """
    paths_by_name: dict[str, dict[str, Path]] = defaultdict(dict)
    for value in values:
        if path := get_file_path(value):
            method_suffix = _METHOD_SUFFIX.search(str(value))
            paths_by_name[method_suffix[0] if method_suffix else path.name][str(value)] = path
    labels = {}
    for name, paths in paths_by_name.items():
        if len(paths) > 1:
            common_directory = os.path.commonpath(paths.values())
            for value, path in paths.items():
                label = str(path.relative_to(common_directory))
                labels[value] = label if name == path.name else f"{name[1:]} ({label})"
    return labels


def redact_uri(uri: str) -> str:
    """Return `uri` without its user information, query and other `key=value` parameters."""
    scheme, separator, remainder = _URI_PARAMETERS.sub("", uri).partition("://")
    if not remainder.startswith("/"):
        user_information, _, address = remainder.rpartition("@")
        # An unescaped password may contain `/`, but `bucket/name@1` has no password.
        if ":" in user_information or "/" not in user_information:
            remainder = address
        # A password that contains `?key=` lost its `@` with the query, and now follows the host.
        if "@" in uri:
            remainder = re.sub(r"^([\w.%-]*):(?!\d+(/|$)).*", r"\1", remainder)
    return scheme + separator + remainder


def redact_credentials(text: str, uris: Iterable[str] = ()) -> str:
    """Apply `redact_uri` to each URI in `text`, and mask the credentials of `uris` anywhere in it.

    Libraries quote parts of a URI in their errors, so pass the URI that was given to them.
    """
    for uri in uris:
        text = text.replace(uri, redact_uri(uri))
        secrets = re.findall(r"[?;#&][\w.%-]+=([^&;]+)", uri)
        if user_information := re.search(r"://(?:[^:/]*:(.+)|([^:/]+))@", uri):
            secrets.append(user_information[1] or user_information[2])
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
    return _URI.sub(lambda match: redact_uri(match[0]), text)


@dataclass(frozen=True)
class Paths:
    """The directories and services that a command uses."""

    home: Path
    store: str = field(repr=False)
    """A directory or a bucket URI."""
    data: Path | None
    tracking_uri: str = field(repr=False)

    @classmethod
    def resolve(
        cls,
        home: PathArgument = None,
        store: PathArgument = None,
        data: PathArgument = None,
        tracking_uri: str | None = None,
    ) -> Self:
        """Take each location from its argument, else its environment variable, else the default.

        Raises:
            InputError: If `data` does not exist, `store` is a file, or `home` cannot be created.
        """
        home = get_absolute_path(home) if home else get_default_home()
        store = str(store or os.environ.get("RAY_FAIR_STORE") or home / "store")
        data = data or os.environ.get("RAY_FAIR_DATA")
        if data and not get_absolute_path(data).is_dir():
            raise InputError(f"The data directory {get_absolute_path(data)} does not exist.")
        if "://" not in store and any(
            parent.is_file() for parent in (get_absolute_path(store) / "runs").parents
        ):
            raise InputError(
                f"The store {get_absolute_path(store)} is a file or inside one. "
                "Set --store to a directory."
            )
        try:
            home.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The home directory {home} cannot be created: {error.strerror}."
            ) from None
        return cls(
            home=home,
            store=store if "://" in store else str(get_absolute_path(store)),
            data=get_absolute_path(data) if data else None,
            tracking_uri=tracking_uri
            or os.environ.get("MLFLOW_TRACKING_URI")
            or get_database_uri(home),
        )

    @property
    def download_directory(self) -> Path:
        return self.home / "downloads"

    @property
    def redacted_tracking_uri(self) -> str:
        """`tracking_uri` without credentials."""
        return redact_uri(self.tracking_uri)
