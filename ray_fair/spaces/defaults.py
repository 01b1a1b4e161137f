"""Find the keys of a configuration that have their default value, explicitly or implicitly."""

from collections.abc import Iterator, Mapping

from ray_fair.core.configuration import Configuration, select_by_prefix
from ray_fair.core.registry import Method, Params, Scalar
from ray_fair.spaces.keys import PLANNERS, Point, get_dataset_choice, get_planner, get_settings


def find_default_keys(point: Point, configuration: Configuration) -> frozenset[str]:
    """Return the keys that can be omitted from `point` without changing the configuration."""
    choices = get_planner(point).DEFAULT_CHOICES
    # `model` and `decoder` select the task, so neither can be omitted.
    keys = {key for key in choices.keys() - PLANNERS if point.get(key) == choices[key]}
    keys.update(_find_default_fields(get_settings(point), "", {}))
    keys.update(_find_default_fields(get_dataset_choice(point).params, "dataset.", {}))
    for key, choice in configuration.choices.items():
        overrides = _get_method_defaults(choice.method, select_by_prefix(key, point), configuration)
        keys.update(_find_default_fields(choice.params, f"{key}.", overrides))
    return frozenset(keys)


def _get_method_defaults(
    method: Method, explicit_values: Mapping[str, Scalar], configuration: Configuration
) -> dict[str, Scalar]:
    """Return the dataset defaults of `method`, each computed without its own explicit value."""
    if not (get_defaults := method.defaults):
        return {}
    dataset, stats = configuration.dataset, configuration.dataset_stats
    defaults = {
        key: value
        for key, value in get_defaults(dataset, stats, explicit_values).items()
        if key not in explicit_values
    }
    for name in explicit_values:
        other_defaults = get_defaults(
            dataset, stats, {key: value for key, value in explicit_values.items() if key != name}
        )
        if name in other_defaults:
            defaults[name] = other_defaults[name]
    return defaults


def _find_default_fields(
    params: Params, prefix: str, overrides: Mapping[str, Scalar]
) -> Iterator[str]:
    for attribute, field in type(params).model_fields.items():
        name = field.alias or attribute
        if getattr(params, attribute) == overrides.get(name, field.default):
            yield prefix + name
