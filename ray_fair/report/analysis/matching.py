"""Finds the configurations that a table or a claim requires, and groups the comparable ones.

This module reads no metric, so results cannot influence which runs are shown.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ray_fair.core.configuration import resolve_choice
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError
from ray_fair.core.paths import get_distinct_labels
from ray_fair.core.registry import Scalar
from ray_fair.data.catalog import DATASETS
from ray_fair.data.published import PUBLISHED_DATASETS
from ray_fair.data.sources import locate_dataset
from ray_fair.report.analysis.samples import SeedSample
from ray_fair.report.labels import format_setting, get_display_name
from ray_fair.spaces.grid import iterate_probe_points
from ray_fair.spaces.keys import CATALOGS, get_method, get_planner
from ray_fair.spaces.space import load_space

RunFilter = Mapping[str, Scalar]
"""The settings that a configuration must have. All other keys have the paper's values."""

_PAPER_VALUE = object()
_Choices = tuple[tuple[str, Scalar], ...]


@dataclass(frozen=True, kw_only=True)
class ItemSpec:
    """The base class of the specifications of a paper's tables, figures and claims."""

    name: str
    title: str
    space: str
    """The shipped space that computes the item's runs."""
    datasets: Sequence[str]
    includes_other_datasets: bool = True
    """Whether the item also shows the other datasets that `space` was run on."""
    settings: RunFilter = field(default_factory=dict)
    """The paper's non-default values. Runs with other values are shown as deviations."""

    @property
    def filters(self) -> Sequence[RunFilter]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FilterMatch:
    """A configuration that matches a `RunFilter`."""

    sample: SeedSample
    parameters: Mapping[str, object]
    """The settings of `sample` except its choices. `_PAPER_VALUE` replaces each paper value."""

    @property
    def deviations(self) -> dict[str, object]:
        return {key: value for key, value in self.parameters.items() if value is not _PAPER_VALUE}


@dataclass(frozen=True, eq=False)
class ComparisonGroup:
    """Configurations that agree on every shared key, except those that their filters set."""

    spec: ItemSpec
    dataset: str
    protocol: str
    matches: Sequence[FilterMatch | None]
    """One for each of `spec.filters`."""
    dataset_label: str | None = None
    """Replaces the display name of a dataset file whose name is ambiguous."""

    @property
    def deviations(self) -> dict[str, object]:
        """The settings that differ from the paper's."""
        return {k: v for match in self.matches if match for k, v in match.deviations.items()}

    @property
    def has_paper_settings(self) -> bool:
        return self.dataset in self.spec.datasets and not self.deviations

    @property
    def is_empty(self) -> bool:
        return not any(self.matches)

    @property
    def heading(self) -> str:
        if self.is_empty:
            return get_display_name(self.dataset)
        deviations = self.deviations
        parts = [self.dataset_label or get_display_name(self.dataset), f"{self.protocol} protocol"]
        if "encoder.lm" in deviations:
            parts.append(Path(str(deviations["encoder.lm"])).name)
        if self.dataset.startswith("synthetic_"):
            parts.append("synthetic data")
        elif deviations:
            parts.append("not the paper's settings")
        elif not self.has_paper_settings:
            parts.append("not in the paper")
        return ", ".join(parts)

    @property
    def notes(self) -> list[str]:
        text = ", ".join(f"{k}={format_setting(v)}" for k, v in self.deviations.items())
        return [f"Unlike the paper: {text}."] if text else []

    @property
    def command(self) -> str:
        """The shell command that runs the missing configurations; empty if none is missing."""
        if all(self.matches):
            return ""
        space, samples = self.spec.space, [match.sample for match in self.matches if match]
        profiles = {
            name for sample in samples for name in sample["profile"] if isinstance(name, str)
        }
        profile = min(profiles, default=None) if self.deviations else None
        profile_settings = _load_profile_settings(space, profile) if profile else set()
        arguments = ["ray-fair", "sweep", space]
        if profile_settings:
            arguments.append(f"--profile={profile}")
        arguments.append(f"--set=dataset={self.dataset}")
        if self.protocol != "strict":
            arguments.append(f"--set=protocol={self.protocol}")
        for key, value in self.deviations.items():
            if (key, value) not in profile_settings:
                text = value if isinstance(value, str) else json.dumps(value)
                arguments.append(f"--set={key}?={text}" if "." in key else f"--set={key}={text}")
        return shlex.join(arguments)


class ConfigurationIndex:
    """Looks up the current configurations that match an `ItemSpec`.

    Runs with the paper's settings match from any space, and others only from the item's own space.

    Args:
        samples: All configurations.
        studied_keys: The parameters that the paper varies. Their values must match exactly.
    """

    def __init__(self, samples: Iterable[SeedSample], studied_keys: Collection[str]) -> None:
        self._studied_keys = studied_keys
        self._samples: dict[_Choices, list[SeedSample]] = defaultdict(list)
        for sample in samples:
            if not sample["replaced"][0]:
                self._samples[_get_choices(sample.settings)].append(sample)

    def find_groups(self, spec: ItemSpec) -> list[ComparisonGroup]:
        """Return the groups, including one per dataset with the paper's settings, maybe empty."""
        matches: dict[tuple[str, str], list[tuple[int, FilterMatch]]] = defaultdict(list)
        for index, run_filter in enumerate(spec.filters):
            for match in self._find_matches(spec, run_filter):
                settings = match.sample.settings
                matches[str(settings["dataset"]), str(settings["protocol"])].append((index, match))
        filter_count = len(spec.filters)
        labels = get_distinct_labels(dataset for dataset, _ in matches)
        groups = [
            ComparisonGroup(
                spec,
                dataset,
                protocol,
                list(map(members.get, range(filter_count))),
                labels.get(dataset),
            )
            for dataset, protocol in sorted(matches, key=lambda key: _get_sort_key(*key))
            for members in _group_compatible_matches(matches[dataset, protocol])
        ]
        covered_datasets = {group.dataset for group in groups if group.has_paper_settings}
        missing_datasets = [dataset for dataset in spec.datasets if dataset not in covered_datasets]
        return groups + [
            ComparisonGroup(spec, name, "strict", [None] * filter_count)
            for name in missing_datasets
        ]

    def _find_matches(self, spec: ItemSpec, run_filter: RunFilter) -> Iterator[FilterMatch]:
        choices = _get_choices(run_filter)
        for sample in self._samples.get(choices, ()):
            dataset = str(sample.settings["dataset"])
            defaults = _get_defaults(dataset, choices)
            expected = {**defaults, **spec.settings, **run_filter}
            actual = {**defaults, **sample.settings}
            if any(actual[key] != expected.get(key) for key in actual if key in self._studied_keys):
                continue
            parameters = {
                key: _PAPER_VALUE if value == expected.get(key) else value
                for key, value in actual.items()
                if key not in (*CATALOGS, "protocol")
            }
            match, is_paper_dataset = FilterMatch(sample, parameters), dataset in spec.datasets
            is_shown_dataset = is_paper_dataset or spec.includes_other_datasets
            is_from_own_space = spec.space in sample.spaces and is_shown_dataset
            if is_from_own_space or (is_paper_dataset and not match.deviations):
                yield match


def _get_sort_key(dataset: str, protocol: str) -> tuple[bool, str, bool]:
    return dataset not in PUBLISHED_DATASETS, dataset, protocol != "strict"


def _group_compatible_matches(
    matches: Sequence[tuple[int, FilterMatch]],
) -> Iterator[dict[int, FilterMatch]]:
    """Yield matches by filter index: first the paper's settings, then each set of deviations."""
    if exact_matches := {index: match for index, match in matches if not match.deviations}:
        yield exact_matches
    deviating_matches = [pair for pair in matches if pair[1].deviations]
    # Matches with more keys start the groups, so that one with few keys joins every compatible one.
    deviating_matches.sort(key=lambda pair: -len(pair[1].parameters))
    grouped_matches: set[tuple[int, FilterMatch]] = set()
    for first in deviating_matches:
        if first in grouped_matches:
            continue
        members: dict[int, FilterMatch] = {}
        parameters: dict[str, object] = {}
        for index, match in [first, *deviating_matches, *exact_matches.items()]:
            if index not in members and all(
                parameters.get(key, value) == value for key, value in match.parameters.items()
            ):
                members[index] = match
                parameters |= match.parameters
        grouped_matches.update(members.items())
        yield members


def _get_choices(settings: RunFilter) -> _Choices:
    resolved = {**get_planner(settings).DEFAULT_CHOICES, **settings}
    return tuple((key, resolved[key]) for key in CATALOGS if key in resolved and key != "dataset")


@cache
def _get_defaults(dataset: str, choices: _Choices) -> dict[str, Scalar]:
    """Return every parameter's default, which is the paper's value."""
    point = {"dataset": dataset, **dict(choices)}
    defaults: dict[str, Scalar] = {}
    stats = get_expected_stats(dataset if dataset in PUBLISHED_DATASETS else "dblp")
    for key, name in point.items():
        params = resolve_choice(key, str(name), get_method(key, point), {}, dataset, stats).params
        defaults |= {f"{key}.{k}": v for k, v in params.model_dump(by_alias=True).items()}
    return defaults


@cache
def _load_profile_settings(space: str, profile: str) -> set[tuple[str, object]]:
    try:
        cells = load_space(space, profile).cells
    except InputError:
        return set()
    return {
        item for cell in cells for point in iterate_probe_points(cell) for item in point.items()
    }


def get_expected_stats(dataset: str) -> DatasetStats:
    """Return the counts that a named dataset's files are verified against when they are read."""
    params = DATASETS[dataset].params()
    return locate_dataset(
        dataset, params, "paper", data_directory=None, download_directory=Path()
    ).expected_stats
