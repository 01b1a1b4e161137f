"""Load a space, apply its profile and overrides, and run the validation that needs no data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ray_fair.core.configuration import get_parameter_names, validate_values
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.objectives import Direction, get_metric_spec
from ray_fair.core.paths import get_absolute_path, get_distinct_labels
from ray_fair.core.registry import Params
from ray_fair.core.yaml_loader import read_yaml
from ray_fair.spaces.grid import (
    Cell,
    check_conditions,
    check_run_count,
    expand_grids,
    get_cell_size,
    iterate_points,
)
from ray_fair.spaces.includes import list_shipped_spaces, read_section
from ray_fair.spaces.keys import (
    MAX_SEED,
    RESOURCE_KEYS,
    DatasetChoice,
    Resources,
    get_dataset_choice,
)
from ray_fair.spaces.plugin_validation import check_method_keys, check_unique_names
from ray_fair.spaces.values import Key, Layer, Range, merge_layers, read_layer, read_seeds

SINGLE_RUNS = "single_runs"


class SweepOptions(Params):
    """Options of a sweep. The command line overrides the profile, which overrides the file."""

    seeds: Any = 1
    search: Literal["grid", "optuna"] = "grid"
    trials: int = Field(default=24, ge=1)
    search_seed: int = Field(default=0, ge=0, le=MAX_SEED)
    objectives: Any = None
    prune: bool = False


class _SpaceFile(SweepOptions):
    description: str = ""
    space: dict[str, Any] = Field(default_factory=dict)
    grids: list[dict[str, Any]] = Field(default_factory=list)
    profiles: dict[str, dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Space:
    """A validated space."""

    name: str
    path: Path | None = None
    """The YAML file of the space, or None for a single run."""
    profile: str | None
    cells: Sequence[Cell]
    seeds: tuple[int, ...]
    resources: Resources
    options: SweepOptions
    display_keys: frozenset[str]
    """The axes and overridden keys, which appear in the names of runs."""

    @cached_property
    def path_labels(self) -> dict[str, str]:
        """Distinct labels for the paths in `cells` that have equal file names."""
        value_tuples = {v for cell in self.cells for v in cell.values() if isinstance(v, tuple)}
        return get_distinct_labels(value for values in value_tuples for value in values)

    def get_objectives(self, cell: Cell) -> Mapping[str, Direction]:
        """Return the direction of each search objective, by default those of the cell's task."""
        metric_spec, requested_objectives = get_metric_spec(cell), self.options.objectives
        if not requested_objectives:
            return metric_spec.objectives
        names = (
            requested_objectives
            if isinstance(requested_objectives, list | dict)
            else [requested_objectives]
        )
        objectives = {}
        for name in names:
            if not isinstance(name, str) or name not in metric_spec.directions:
                hint = suggest_name(str(name).replace("test_", "val_"), metric_spec.directions)
                raise InputError(f"objectives: {name} is not a validation metric. {hint}")
            direction = (
                requested_objectives[name] if isinstance(requested_objectives, dict) else None
            )
            if direction not in (None, "min", "max"):
                raise InputError(f"objectives: {name} needs min or max.")
            objectives[name] = direction or metric_spec.directions[name]
        return objectives


def read_space_description(path: Path) -> str:
    """Return the `description` of the space file at `path`."""
    return _read_file(path).description


def get_space_name(space: str) -> str:
    """Return the name of `space`, which is a name or the path of a YAML file."""
    path = Path(space)
    return path.stem if path.suffix.casefold() in (".yaml", ".yml") else path.name


def load_space(
    space: str,
    profile: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Space:
    """Load and validate a space.

    Args:
        space: The name of a shipped space, or the path of a YAML file.
        profile: The name of one of the profiles of `space`.
        overrides: Keys and values, as from `--set`. Paths are relative to the working directory.
        options: Fields of `SweepOptions`, which override those of the file and the profile.

    Raises:
        InputError: If the file, the profile, a key or a value is invalid.
    """
    shipped_paths = list_shipped_spaces()
    path = shipped_paths.get(space) or get_absolute_path(space)
    if not path.is_file():
        raise InputError(
            f"{space} is neither a shipped space nor a file. {suggest_name(space, shipped_paths)}"
        )
    file = _read_file(path)
    if profile is not None and profile not in file.profiles:
        hint = suggest_name(profile, file.profiles) or "It has none."
        raise InputError(f"{space} has no profile {profile}. {hint}")
    profile_section = dict(file.profiles[profile]) if profile else {}
    names = get_parameter_names(SweepOptions)
    file_options = {name: profile_section.pop(name, getattr(file, name)) for name in names}
    base_layer = read_section(file.space, path.parent)
    profile_layer = read_section(profile_section, path.parent)
    grid_layers = [read_section(grid, path.parent) for grid in file.grids or [{}]]
    override_layer = read_layer(overrides or {})
    _check_layers([base_layer, *grid_layers, profile_layer, override_layer])
    grids = [merge_layers(merge_layers(base_layer, grid), profile_layer) for grid in grid_layers]
    sweep_options = validate_values(SweepOptions, {**file_options, **(options or {})}, "", space)
    if "trials" in (options or {}) and sweep_options.search != "optuna":
        raise InputError("--trials needs --search optuna; a grid runs all its configurations.")
    if "prune" in (options or {}) and sweep_options.search != "optuna":
        raise InputError("--prune needs --search optuna; a grid runs all its configurations.")
    if (
        sweep_options.prune
        and sweep_options.search == "optuna"
        and len(read_seeds(sweep_options.seeds)) < 2
    ):
        raise InputError("prune needs two or more seeds, since it skips a trial's later seeds.")
    return _build_space(get_space_name(space), path, profile, grids, override_layer, sweep_options)


def create_single_run_space(values: Mapping[str, Any], seed: int) -> Space:
    """Return the space that consists of the configuration `values` with `seed`."""
    space = _build_space(
        SINGLE_RUNS, None, None, [{}], _read_single_values(values), SweepOptions(seeds=seed)
    )
    if len(space.seeds) > 1:
        raise InputError("One run takes one seed. Use a sweep for more.")
    return space


def parse_dataset_choice(values: Mapping[str, Any]) -> DatasetChoice:
    """Return the dataset that `values` selects. Only dataset keys and `protocol` are valid."""
    point = next(
        iterate_points({key.name: value for key, value in _read_single_values(values).items()})
    )
    for key in point:
        if key.partition(".")[0] not in ("dataset", "protocol"):
            raise InputError(f"{key} does not apply to a dataset.")
    return get_dataset_choice(point)


def _read_single_values(values: Mapping[str, Any]) -> Layer:
    layer = read_layer(values)
    _check_layers([layer])
    for key, key_values in layer.items():
        if isinstance(key_values, Range) or len(key_values) > 1:
            raise InputError(f"{key} takes one value here. Use a sweep for more.")
    return layer


def _check_layers(layers: Sequence[Layer]) -> None:
    """Check `layers` together, since one may choose the method whose parameters another sets."""
    check_method_keys(layers)
    check_conditions(layers)


def _read_file(path: Path) -> _SpaceFile:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a space: it needs a `space:` section of keys and values.")
    sections = {str(key).casefold(): value for key, value in content.items() if value is not None}
    return validate_values(_SpaceFile, sections, "", f"a space ({path})")


def _build_space(
    name: str,
    path: Path | None,
    profile: str | None,
    grids: Sequence[Layer],
    overrides: Layer,
    options: SweepOptions,
) -> Space:
    grids = [merge_layers(grid, overrides) for grid in grids]
    check_unique_names(grids)
    resources = _read_resources(grids)
    grids = [_drop_resources(grid) for grid in grids]
    cells = expand_grids(grids, required_keys=_drop_resources(overrides))
    range_keys = [
        key for cell in cells for key, values in cell.items() if isinstance(values, Range)
    ]
    seeds = read_seeds(options.seeds)
    if options.search == "grid":
        if range_keys:
            raise InputError(f"{range_keys[0]} is a range: give a list, or use --search optuna.")
        check_run_count(sum(map(get_cell_size, cells)) * len(seeds))
    axes = [
        key
        for cell in cells
        for key, values in cell.items()
        if isinstance(values, Range) or len(values) > 1
    ]
    space = Space(
        name=name,
        path=path,
        profile=profile,
        cells=cells,
        seeds=seeds,
        resources=resources,
        options=options,
        display_keys=frozenset([*axes, *(key.name for key in overrides)]),
    )
    for cell in cells:
        space.get_objectives(cell)
    return space


def _drop_resources(layer: Layer) -> Layer:
    return {key: values for key, values in layer.items() if key.name not in RESOURCE_KEYS}


def _read_resources(grids: Sequence[Layer]) -> Resources:
    resource_values = {}
    for grid in grids:
        for key in grid.keys() - _drop_resources(grid).keys():
            values = grid[key]
            is_shared = all(other.get(Key(key.name)) == values for other in grids)
            if isinstance(values, Range) or len(values) > 1 or key.conditions or not is_shared:
                raise InputError(f"{key.name} takes one value for the whole sweep.")
            resource_values[key.name] = values[0]
    resources: Resources = validate_values(Resources, resource_values, "", "a sweep")
    if resources.gpus is not None and resources.device == ("cpu" if resources.gpus else "cuda"):
        raise InputError(
            f"resources.gpus={resources.gpus:g} contradicts device={resources.device}."
        )
    return resources
