"""The interface of every dataset source."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError
from ray_fair.core.paths import compute_file_sha256

if TYPE_CHECKING:
    from ray_fair.data.dataset import Dataset

READER_VERSION = 2
"""Part of every file fingerprint. Increment it when the reader's output or errors change."""


class DatasetSource(ABC):
    """Identifies, downloads and reads one dataset. The defaults suit a source without files."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that determines the dataset, except paths. Reads all files."""

    @abstractmethod
    def read_unchecked(self) -> Dataset:
        """Read the dataset without checking for label leakage."""

    @property
    def file_paths(self) -> tuple[Path, ...]:
        """The files from which the dataset is read."""
        return ()

    @property
    def missing_files(self) -> tuple[str, ...]:
        """The names of the files that must be downloaded."""
        return ()

    @property
    def expected_stats(self) -> DatasetStats:
        """The dataset's counts, which are estimates while files are missing."""
        return self.read_checked().stats

    def download_missing_files(self) -> None:  # noqa: B027 (only published datasets have files to download)
        """Download the missing files, or raise InputError with their URLs."""

    def read_checked(self) -> Dataset:
        """Read the dataset, or raise InputError if it is invalid or a feature leaks the label."""
        return self.read_unchecked()


def hash_files(paths: Collection[Path]) -> list[str]:
    """Return the SHA-256 of each file, or raise InputError if one is unreadable."""
    try:
        return [compute_file_sha256(path) for path in paths]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
