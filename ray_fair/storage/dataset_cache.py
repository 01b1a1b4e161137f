"""Read each dataset once and save it in the store, from which workers load it."""

import time
from dataclasses import asdict
from functools import cache

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError, StoreError
from ray_fair.core.paths import Paths
from ray_fair.core.results import Result
from ray_fair.core.stages import StageOutput, create_data_stage
from ray_fair.data.base_source import DatasetSource
from ray_fair.data.sources import locate_dataset
from ray_fair.spaces.keys import DatasetChoice
from ray_fair.storage.store import Store

_MAX_READ_ATTEMPTS = 3


def locate_source(paths: Paths, dataset: DatasetChoice) -> DatasetSource:
    """Return the source of `dataset`, whose published files are searched for under `paths`."""
    return locate_dataset(
        dataset.name,
        dataset.params,
        dataset.protocol,
        data_directory=paths.data,
        download_directory=paths.download_directory,
        text=dataset.text,
    )


class DatasetCache:
    """Maps source fingerprints to the datasets in `store`.

    Args:
        paths: The data and download directories.
        store: The destination of the datasets.
        download: If False, a dataset with missing files is planned from its published counts.
    """

    def __init__(self, paths: Paths, store: Store, *, download: bool = True) -> None:
        self._paths, self._store, self._download = paths, store, download
        self.missing_datasets: set[str] = set()
        """The names of the datasets that were planned from their published counts."""
        self.prepare_dataset = cache(self._prepare_dataset)
        """Stores a dataset if necessary, and returns its checksum and counts."""

    def _prepare_dataset(self, dataset: DatasetChoice) -> tuple[str, DatasetStats]:
        source = locate_source(self._paths, dataset)
        if source.missing_files and not self._download:
            self.missing_datasets.add(dataset.name)
            return dataset.name, source.expected_stats
        source.download_missing_files()
        try:
            for _ in range(_MAX_READ_ATTEMPTS):
                if entry := self._find_or_store_dataset(source):
                    return entry
        except StoreError as error:
            # This is a command's first access to the store, so no work has started.
            raise InputError(str(error)) from None
        raise InputError(
            f"dataset {dataset.name}: its files changed during each of {_MAX_READ_ATTEMPTS} "
            "reads. Wait until they are completely written, then repeat the command."
        )

    def _find_or_store_dataset(self, source: DatasetSource) -> tuple[str, DatasetStats] | None:
        """Return the checksum and counts, or None if a file changed while it was read."""
        timestamps, fingerprint = _get_timestamps(source), source.fingerprint
        entry_path = f"datasets/{fingerprint}.json"
        entry = self._store.files.read_json(entry_path)
        if entry and self._store.has_stage(create_data_stage(entry["checksum"])):
            fields = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in entry["facts"].items()
            }
            return entry["checksum"], DatasetStats(**fields)  # type: ignore[arg-type]
        dataset = source.read_checked()
        # The fingerprint detects a write within the clock's resolution; timestamps, a reverted one.
        if (source.fingerprint, _get_timestamps(source)) != (fingerprint, timestamps):
            return None
        checksum, stats = dataset.checksum, dataset.stats
        result = Result(name="data", ended=time.time())
        self._store.save_stage(
            create_data_stage(checksum), StageOutput(dataset.to_arrays()), result
        )
        self._store.files.write_json(entry_path, {"checksum": checksum, "facts": asdict(stats)})
        return checksum, stats


def _get_timestamps(source: DatasetSource) -> list[tuple[int, int]]:
    try:
        stat_results = [path.stat() for path in source.file_paths]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return [(stat_result.st_mtime_ns, stat_result.st_ctime_ns) for stat_result in stat_results]
