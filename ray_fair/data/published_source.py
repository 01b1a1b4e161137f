"""The source of a named dataset whose files are published."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError
from ray_fair.core.stages import compute_digest
from ray_fair.data.base_source import READER_VERSION, DatasetSource, hash_files
from ray_fair.data.catalog import DATASETS
from ray_fair.data.download import DownloadError, download_file
from ray_fair.data.published import PublishedDataset

if TYPE_CHECKING:
    from ray_fair.data.dataset import Dataset


@dataclass(frozen=True)
class PublishedSource(DatasetSource):
    name: str
    published: PublishedDataset
    options: dict[str, Any]
    """The keyword arguments of the dataset's reader."""
    directories: tuple[Path, ...]
    """Searched in order. Files are downloaded to the last one."""

    @property
    def fingerprint(self) -> str:
        versions = [READER_VERSION, DATASETS[self.name].version]
        return compute_digest([self.name, versions, self.options, hash_files(self.file_paths)])

    @property
    def file_paths(self) -> tuple[Path, ...]:
        return tuple(self._get_existing_paths().values())

    @property
    def missing_files(self) -> tuple[str, ...]:
        return tuple(name for name, path in self._resolve_paths().items() if not path.is_file())

    @property
    def expected_stats(self) -> DatasetStats:
        published = self.published
        node_count, class_count = published.node_count, published.class_count
        group_sizes = published.group_sizes or (node_count // class_count,) * class_count
        words_per_node = published.words_per_node if self.options.get("text", True) else 0
        return DatasetStats(
            nodes=node_count,
            edges=published.edge_count,
            features=published.feature_count - len(self.options.get("drop", ())),
            classes=4 if self.options.get("task") == "areas" else class_count,
            group_sizes=group_sizes,
            labelled=published.labelled_count,
            labelled_per_group=tuple(
                size * published.labelled_count // node_count for size in group_sizes
            ),
            has_split=False,
            has_text=words_per_node > 0,
            tokens=words_per_node * node_count,
        )

    def download_missing_files(self) -> None:
        for file in self.published.files:
            if file.name in self.missing_files:
                try:
                    download_file(file.url, self.directories[-1] / file.name, file.sha256)
                except DownloadError as error:
                    reason = f"{file.name} could not be downloaded: {error}"
                    raise self._make_missing_error(reason) from None

    def read_unchecked(self) -> Dataset:
        from ray_fair.data.tables.adjacency import PARSER_ERRORS

        paths = self._get_existing_paths()
        read_dataset = DATASETS[self.name].load_entry()
        try:
            dataset = read_dataset(paths, **self.options)
        except InputError as error:
            raise self._make_mismatch_error(str(error)) from None
        except PARSER_ERRORS as error:
            raise self._make_mismatch_error(f"{type(error).__name__}: {error}.") from None
        self._check_counts(dataset.stats)
        return dataset

    def read_checked(self) -> Dataset:
        from ray_fair.data.leakage import find_label_leaks, format_leaks

        dataset = self.read_unchecked()
        known_leaks = self.published.leaking_columns
        if leaks := [leak for leak in find_label_leaks(dataset) if leak.name not in known_leaks]:
            reason = f"A feature leaks the label: {format_leaks(leaks, 'column')}."
            raise self._make_mismatch_error(reason)
        return dataset

    def _check_counts(self, actual: DatasetStats) -> None:
        expected = self.expected_stats
        fields = ["nodes", "edges", "features", "classes", "labelled"]
        if self.published.group_sizes:
            fields.append("group_sizes")
        mismatches = [
            f"{field.replace('_', ' ')}: {getattr(actual, field)}, not {getattr(expected, field)}"
            for field in fields
            if getattr(actual, field) != getattr(expected, field)
        ]
        if mismatches:
            raise self._make_mismatch_error(f"Their counts differ ({'; '.join(mismatches)}).")

    def _resolve_paths(self) -> dict[str, Path]:
        def resolve_path(name: str) -> Path:
            candidates = [directory / name for directory in self.directories]
            return next((path for path in candidates if path.is_file()), candidates[-1])

        return {file.name: resolve_path(file.name) for file in self.published.files}

    def _get_existing_paths(self) -> dict[str, Path]:
        if self.missing_files:
            raise self._make_missing_error("files are missing")
        return self._resolve_paths()

    def _make_missing_error(self, reason: str) -> InputError:
        missing_files = self.missing_files
        urls = "".join(
            f"\n  {file.name}: {file.url}"
            for file in self.published.files
            if file.name in missing_files
        )
        directories = " or ".join(map(str, self.directories))
        return InputError(f"dataset {self.name}: {reason}. Put these files in {directories}:{urls}")

    def _make_mismatch_error(self, reason: str) -> InputError:
        paths = "".join(f"\n  {path}" for path in self._resolve_paths().values())
        return InputError(
            f"These files are not the published {self.name}. {reason} Replace them, or remove "
            f"them so that they are downloaded. Other data needs a dataset file.{paths}"
        )
