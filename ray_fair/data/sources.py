"""Resolves the `dataset` key to a source: a generator, published files, a dataset file or a graph.

Locating and fingerprinting a dataset parses no table and imports no table library.
"""

import os
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ray_fair.core.configuration import validate_values
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import Paths
from ray_fair.core.registry import Params, Protocol
from ray_fair.core.stages import compute_digest
from ray_fair.data.base_source import READER_VERSION, DatasetSource, hash_files
from ray_fair.data.catalog import DATASETS
from ray_fair.data.published import PUBLISHED_DATASETS
from ray_fair.data.published_source import PublishedSource
from ray_fair.data.tables.schema import DatasetSchema, read_schema

if TYPE_CHECKING:
    from ray_fair.data.dataset import Dataset
    from ray_fair.data.tables.reader import TableDataset


@dataclass(frozen=True)
class _GeneratedSource(DatasetSource):
    name: str
    params: Params

    @property
    def fingerprint(self) -> str:
        return compute_digest([self.name, DATASETS[self.name].version, self.params])

    def read_unchecked(self) -> Dataset:
        return DATASETS[self.name].load_entry()(**self.params.model_dump())


@dataclass(frozen=True)
class _DatasetFileSource(DatasetSource):
    schema: DatasetSchema
    paths_by_name: dict[str, Path]

    @property
    def fingerprint(self) -> str:
        settings = self.schema.model_dump(exclude={"nodes", "edges"})
        return compute_digest([READER_VERSION, settings, hash_files(self.file_paths)])

    @property
    def file_paths(self) -> tuple[Path, ...]:
        return tuple(self.paths_by_name.values())

    def read_unchecked(self) -> TableDataset:
        from ray_fair.data.tables.reader import read_tables

        dataset = read_tables(self.paths_by_name, self.schema)
        if not dataset.feature_names and dataset.texts is None:
            raise InputError(
                f"{self.file_paths[0]} has no column left for features, and no text. Add one."
            )
        return dataset

    def read_checked(self) -> Dataset:
        from ray_fair.data.leakage import find_label_leaks, format_leaks

        dataset = self.read_unchecked()
        leaks = [
            leak for leak in find_label_leaks(dataset) if leak.name not in dataset.kept_columns
        ]
        if leaks:
            raise InputError(
                f"{self.file_paths[0]}: a feature leaks the label: "
                f"{format_leaks(leaks, 'column')}. List it under drop in the dataset file, or "
                "under keep to allow the leak."
            )
        return dataset


class InMemorySource(DatasetSource, str):
    """The source of a PyG graph. As a string, it is the name derived from the graph's checksum."""

    dataset: Dataset

    @classmethod
    def from_pyg_data(cls, data: Any) -> Self:
        """Convert the PyG graph `data`, or raise InputError if it is invalid."""
        from ray_fair.data.pyg import convert_pyg_data

        dataset = convert_pyg_data(data)
        source = cls(f"pyg_{dataset.checksum[:8]}")
        source.dataset = dataset
        return source

    @property
    def fingerprint(self) -> str:
        return self.dataset.checksum

    def read_unchecked(self) -> Dataset:
        return self.dataset


def locate_dataset(
    dataset: str,
    params: Params,
    protocol: Protocol,
    *,
    data_directory: Path | None,
    download_directory: Path,
    text: bool = False,
) -> DatasetSource:
    """Return the source of `dataset` without reading its tables.

    Args:
        dataset: A catalog name, the path of a dataset file, or an `InMemorySource`.
        params: The `dataset.*` parameters.
        protocol: "strict" drops a published dataset's columns that leak the label.
        data_directory: Searched first for published files, and never written to.
        download_directory: Searched next, and the destination of downloads.
        text: Whether to generate texts for a dataset that derives them from its table.

    Raises:
        InputError: The name is unknown, or the dataset file is invalid.
    """
    if isinstance(dataset, InMemorySource):
        return dataset
    if dataset not in DATASETS:
        return _locate_dataset_file(Path(dataset))
    if dataset not in PUBLISHED_DATASETS:
        return _GeneratedSource(dataset, params)
    published, options = PUBLISHED_DATASETS[dataset], params.model_dump()
    if published.generates_text:
        options["text"] = text
    if published.leaking_columns:
        options["drop"] = [] if protocol == "paper" else list(published.leaking_columns)
    directories = tuple(root / dataset for root in (data_directory, download_directory) if root)
    return PublishedSource(dataset, published, options, directories)


def _locate_dataset_file(path: Path) -> DatasetSource:
    if not path.is_file():
        raise InputError(
            f"dataset: {path} is neither a named dataset nor a dataset file. "
            f"{suggest_name(path.name, DATASETS)}"
        )
    schema = read_schema(path)
    paths_by_name = {}
    for key, name in (("nodes", schema.nodes), ("edges", schema.edges)):
        table_path = path.parent / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
        if not table_path.is_file():
            sibling_names = [sibling.name for sibling in table_path.parent.glob("*.*")][:50]
            raise InputError(
                f"{path}: {key}: there is no file {table_path}. Paths are relative to the dataset "
                f"file. {suggest_name(table_path.name, sibling_names)}".strip()
            )
        paths_by_name[name] = table_path
    return _DatasetFileSource(schema, paths_by_name)


def load_dataset(
    dataset: str | Path, *, protocol: Protocol = "strict", text: bool = False, **params: Any
) -> "Dataset":  # noqa: UP037 (unquoted, inspect.signature would raise NameError)
    """Load a dataset, and download its files if they are not in RAY_FAIR_DATA.

    Args:
        dataset: The name of a dataset, or the path of a dataset file.
        protocol: "strict" drops a published dataset's columns that leak the label.
        text: Whether to generate texts for a dataset that derives them from its table.
        **params: The `dataset.*` parameters, without the prefix.

    Raises:
        InputError: An argument or a file is invalid or ambiguous, a feature leaks the label, or
            a download failed.
    """
    name = str(dataset)
    if protocol not in typing.get_args(Protocol):
        raise InputError(f"protocol: {protocol!r} is not valid. Choose from: strict, paper.")
    params_type = DATASETS[name].params if name in DATASETS else Params
    paths = Paths.resolve()
    source = locate_dataset(
        name,
        validate_values(params_type, params, "dataset.", name),
        protocol,
        data_directory=paths.data,
        download_directory=paths.download_directory,
        text=text,
    )
    source.download_missing_files()
    return source.read_checked()
