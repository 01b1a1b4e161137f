"""Turn the points of a space into runs."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ray_fair.core.configuration import Configuration, resolve_choice
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Params, Scalar
from ray_fair.core.stages import TrainingStage, compute_digest, create_data_stage, list_ancestors
from ray_fair.plugins.dependencies import get_code_versions
from ray_fair.spaces.defaults import find_default_keys
from ray_fair.spaces.grid import iterate_points
from ray_fair.spaces.keys import (
    CATALOGS,
    DatasetChoice,
    Point,
    Settings,
    get_dataset_choice,
    get_method,
    get_planner,
    get_settings,
    get_short_name,
)
from ray_fair.spaces.space import Space

PrepareDataset = Callable[[DatasetChoice], tuple[str, DatasetStats]]
"""Returns a dataset's checksum and counts."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One configuration with one seed."""

    values: Mapping[str, Scalar]
    """Every key of the configuration, including defaults."""
    default_keys: frozenset[str] = frozenset()
    """The keys of `values` that have their default value."""
    locations: Mapping[str, str] = field(default_factory=dict)
    """By key, each user's method as `/directory/file.py:Name`. `values` omits the directory."""
    choice_versions: Mapping[str, str] = field(default_factory=dict)
    """By key, the version of each chosen method and of the language model."""
    seed: int
    name: str
    """The display name of the configuration."""
    configuration_key: str
    data_checksum: str
    training: TrainingStage

    @property
    def key(self) -> str:
        return compute_digest([self.configuration_key, self.seed])

    @property
    def slot(self) -> str:
        return compute_slot(self.values, self.locations)

    @property
    def command(self) -> str:
        """The shell command that repeats this run from any directory."""
        # JSON scalars are valid YAML.
        overrides = [
            f"--set={key}={json.dumps(value, ensure_ascii=False)}"
            for key, value in {**self.values, **self.locations}.items()
        ]
        return shlex.join(["ray-fair", "run", *overrides, f"--seed={self.seed}"])


def compute_slot(values: Mapping[str, Scalar], locations: Mapping[str, str]) -> str:
    """Hash a configuration's settings and paths, but not the versions of its data and methods."""
    return compute_digest({**values, **locations})


def plan_grid(space: Space, prepare_dataset: PrepareDataset) -> list[Run]:
    """Return the distinct runs of all points of `space`."""
    points = (point for cell in space.cells for point in iterate_points(cell))
    runs = (run for point in points for run in plan_point(space, point, prepare_dataset))
    # Dataset files with equal names and content give equal keys, but each has its own results.
    return list({(run.key, run.values["dataset"]): run for run in runs}.values())


def plan_point(space: Space, point: Point, prepare_dataset: PrepareDataset) -> list[Run]:
    """Return the runs of `point`, one for each seed of `space`."""
    planner = get_planner(point)
    point = planner.canonicalize_point(point)
    settings, dataset = get_settings(point), get_dataset_choice(point)
    checksum, stats = prepare_dataset(dataset)
    choices = {
        key: resolve_choice(
            key,
            str(_strip_directory(point[key])),
            get_method(key, point),
            point,
            dataset.name,
            stats,
        )
        for key in planner.CATALOGS
        if key in point
    }
    configuration = Configuration(
        dataset=dataset.name,
        data=create_data_stage(checksum),
        dataset_stats=stats,
        protocol=settings.protocol,
        split_seed=settings.split_seed,
        choices=choices,
    )
    values = {"dataset": dataset.name, **_dump_params("dataset", dataset.params)}
    values |= settings.model_dump()
    for key, choice in choices.items():
        values |= {key: choice.name, **_dump_params(key, choice.params)}
    # The training key of any seed covers the data and every version. Without directories, the
    # configuration's key is the same after its files are moved.
    training = planner.plan_run(configuration, 0)
    portable_values = {key: _strip_directory(value) for key, value in values.items()}
    configuration_key = compute_digest([training.key, portable_values])
    name = f"{_format_name(values, space)} [{configuration_key[:4]}]"
    default_keys = find_default_keys(point, configuration)
    locations = {key: str(point[key]) for key in choices if point[key] != values[key]}
    choice_versions = _get_choice_versions(configuration, training)
    return [
        Run(
            values=values,
            default_keys=default_keys,
            locations=locations,
            choice_versions=choice_versions,
            seed=seed,
            name=name,
            configuration_key=configuration_key,
            data_checksum=checksum,
            training=planner.plan_run(configuration, seed),
        )
        for seed in space.seeds
    ]


def _get_choice_versions(configuration: Configuration, training: TrainingStage) -> dict[str, str]:
    versions = {key: str(choice.method.version) for key, choice in configuration.choices.items()}
    for stage in list_ancestors([training]):
        if stage.reads_language_model:
            versions["encoder.lm"] = stage.settings["lm"]
    return versions | get_code_versions(training)


def _dump_params(prefix: str, params: Params) -> dict[str, Scalar]:
    return {f"{prefix}.{name}": value for name, value in params.model_dump(by_alias=True).items()}


def _strip_directory(value: Scalar) -> Scalar:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _format_name(values: Mapping[str, Scalar], space: Space) -> str:
    """Return a display name from the non-default choices and the keys in `space.display_keys`."""
    words, default_choices = [], get_planner(values).DEFAULT_CHOICES
    for key, value in values.items():
        label = space.path_labels.get(str(value))
        if key in CATALOGS:
            if key in ("model", "encoder", "decoder") or value != default_choices.get(key):
                words.append(label or get_short_name(key, value))
        elif key == "protocol":
            if value != Settings().protocol:
                words.append(str(value))
        elif key.casefold() in space.display_keys:
            text = f"{value:.4g}" if isinstance(value, float) else label or _strip_directory(value)
            words.append(f"{key.rpartition('.')[2]}={text}")
    return " ".join(words)
