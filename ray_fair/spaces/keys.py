"""The keys that a space may set, and the task that a set of keys selects."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal, cast

from pydantic import Field

from ray_fair.core.configuration import get_parameter_names, select_by_prefix, validate_values
from ray_fair.core.emissions import EmissionFactors
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.registry import Catalog, Method, Params, Protocol, Scalar, get_short_method_name
from ray_fair.data.catalog import DATASETS
from ray_fair.pipelines import link_plan, node_plan, transfer_plan
from ray_fair.plugins.catalog import UserMethodChoice

Point = Mapping[str, Scalar]
"""One value for each key that was set, and for every choice."""

MAX_SEED = 2**31 - 1


class Settings(Params):
    """The keys of a configuration that belong to no method."""

    protocol: Protocol = "strict"
    """`strict` keeps held-out data out of training and selection; `paper` follows the authors."""
    split_seed: int | None = Field(default=None, ge=0, le=MAX_SEED)
    """The seed of the data split. By default each run's seed determines its split."""


class Resources(EmissionFactors):
    """The resources of a whole sweep, which are recorded but are not part of any key."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if they are available; `cuda` never falls back to the CPU."""
    cpus: int = Field(default=1, alias="resources.cpus", ge=1)
    """The number of CPUs and threads of each trial, stage and fine-tuning worker."""
    gpus: float | None = Field(default=None, alias="resources.gpus", ge=0, le=1)
    """The fraction of a GPU per worker. By default 1 for a language model, else 0.25 to 1."""
    workers: int = Field(default=1, alias="resources.workers", ge=1)
    """The number of data-parallel workers of each fine-tuning stage."""
    pack: int | None = Field(default=None, alias="resources.pack", ge=1)
    """The maximum pack size. By default it depends on the method, or on GPU memory."""
    timeout: float | None = Field(default=None, alias="resources.timeout", gt=0, le=1e8)
    """Seconds after which a run, or a user's attack or defense, fails. By default, no limit."""


PLANNERS: Mapping[str, ModuleType] = {"model": node_plan, "decoder": link_plan}
CATALOGS: Mapping[str, Catalog] = {"dataset": DATASETS, **link_plan.CATALOGS, **node_plan.CATALOGS}
RESOURCE_KEYS = get_parameter_names(Resources)
_KEYS = [
    *CATALOGS,
    *get_parameter_names(Settings),
    *RESOURCE_KEYS,
    *(
        f"{choice}.{name}"
        for choice, catalog in CATALOGS.items()
        for method in catalog.values()
        for name in get_parameter_names(method.params)
    ),
]
_DATASET_FILE = Method(summary="A dataset file.")


def get_method(key: str, point: Point) -> Method:
    """Return the method that `point` chooses for `key`."""
    if isinstance(value := point[key], UserMethodChoice):
        return value.method
    # Choices are validated on reading, so only a dataset file is missing from its catalog.
    return CATALOGS[key].get(str(point[key]), _DATASET_FILE)


@dataclass(frozen=True)
class DatasetChoice:
    """Everything that determines which data is loaded."""

    name: str
    """A name from the catalog, the absolute path of a dataset file, or an `InMemorySource`."""
    params: Params
    protocol: Protocol
    text: bool
    """Whether node texts are needed."""


def get_settings(point: Point) -> Settings:
    """Return the validated `Settings` of `point`."""
    values = {key: point[key] for key in Settings.model_fields if key in point}
    settings: Settings = validate_values(Settings, values, "", "a configuration")
    return settings


def validate_params(key: str, point: Point) -> Params:
    """Return the parameters of the choice `key`, without defaults that depend on the dataset."""
    params: Params = validate_values(
        get_method(key, point).params, select_by_prefix(key, point), f"{key}.", str(point[key])
    )
    return params


def find_unused_keys(point: Point) -> dict[str, str]:
    """Map each key that has no effect at `point` to the setting that would enable it."""
    # A user's method may read any of its parameters.
    choice_keys = [
        key for key in CATALOGS if key in point and not isinstance(point[key], UserMethodChoice)
    ]
    return {
        f"{choice_key}.{name}": f"{choice_key}.{fix}"
        for choice_key in choice_keys
        for name, fix in validate_params(choice_key, point).get_unused_parameters().items()
    }


def has_default_value(key: str, point: Point) -> bool:
    """Return whether the parameter `key` has its field's default value at `point`."""
    choice_key, _, name = key.partition(".")
    return name not in validate_params(choice_key, point).model_dump(exclude_defaults=True)


def get_dataset_choice(point: Point) -> DatasetChoice:
    """Return the dataset that `point` chooses, with its parameters and protocol."""
    params, protocol = validate_params("dataset", point), get_settings(point).protocol
    # A model on `shallow` reads the same data as one without an encoder, so they share runs.
    needs_text = "decoder" in point or point.get("encoder", "shallow") != "shallow"
    return DatasetChoice(cast(str, point["dataset"]), params, protocol, needs_text)


def get_short_name(key: str, value: Scalar) -> str:
    """Return a choice's name in run names and `@` conditions: a file's stem, or a class name."""
    return Path(str(value)).stem if key == "dataset" else get_short_method_name(value)


def get_planner(keys: Collection[str]) -> ModuleType:
    """Return the module that plans the task selected by `keys`."""
    task_keys = [key for key in PLANNERS if key in keys]
    if len(task_keys) != 1:
        raise InputError(
            "Set either model (node classification) or decoder (link prediction)"
            f"{', not both' if task_keys else ''}. `ray-fair list` shows their values."
        )
    return transfer_plan if "model" in keys and "encoder" in keys else PLANNERS[task_keys[0]]


def check_key(key: str, plugin_keys: Collection[str] = ()) -> None:
    """Raise `InputError` unless `key` is in `plugin_keys` or some built-in method has it."""
    if key in ("seed", "seeds"):
        raise InputError(f"{key} is not a key: use --seeds (--seed for one run) or `seeds:`.")
    if key not in (keys := [*_KEYS, *plugin_keys]):
        hint = suggest_name(key, keys, fallback="`ray-fair list` shows the valid keys.")
        raise InputError(f"{key} is not a key. {hint}")


def has_parameter(key: str, point: Point) -> bool:
    """Return whether the method that `point` chooses declares the parameter `key`."""
    choice_key, _, name = key.partition(".")
    return choice_key in point and name in get_parameter_names(get_method(choice_key, point).params)


def accepts_any_keyword(method: Method) -> bool:
    """Return whether `method` is a user's method with `**kwargs`."""
    return method.params.model_config["extra"] == "allow"


def accepts_parameter(key: str, point: Point) -> bool:
    """Return whether the method accepts `key`. `**kwargs` accepts all but likely misspellings."""
    choice_key, _, name = key.partition(".")
    method = get_method(choice_key, point)
    close_matches = difflib.get_close_matches(name, get_parameter_names(method.params), cutoff=0.8)
    return name in close_matches or (accepts_any_keyword(method) and not close_matches)
