"""The result of a stage or run, as the store saves it and the tracker records it."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

import numpy as np

Curves = Mapping[str, Sequence[tuple[int, float]]]
"""For each name, its (step, value) points."""

DEGENERATE = "degenerate"
ANPO_CHECKPOINT_COUNT = 11
"""The maximum number of points of an ANPO stage's validation curves that a report reads."""
_LIBRARIES = ("ray-fair", "torch", "torch-geometric", "transformers", "peft", "numpy", "ray")


@dataclass(frozen=True, kw_only=True)
class Result:
    """The stored result of a stage or run. The field names are part of the store format."""

    name: str
    parents: Sequence[str] = ()
    """The keys of the stages that this stage or run read."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """An undefined metric is absent."""
    groups: Sequence[str] = ()
    """The names of the groups that metrics refer to by index."""
    curves: Curves = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    collapsed: bool = False
    error: str | None = None
    seconds: float = 0.0
    """A run's share of its pack's time."""
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    """For a run, the time of each ancestor stage, summed over that stage's workers, by key."""
    ended: float
    """The end time, in seconds since the epoch."""
    environment: Mapping[str, str] = field(default_factory=dict)
    pack: str | None = None
    """Equal for the runs that were trained together."""
    inputs: Mapping[str, str] | None = None
    """The checksums of what user code read, in this stage or an ancestor. None if not recorded."""

    @property
    def worker_seconds(self) -> float:
        return self.seconds * int(self.environment.get("workers", 1))

    @property
    def is_degenerate(self) -> bool:
        """Whether the model is no better than a constant predictor on validation."""
        return self.collapsed or DEGENERATE in self.notes


def select_finite_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the finite `metrics` as Python floats."""
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}


def downsample_curve(values: Sequence[float], max_point_count: int) -> list[tuple[int, float]]:
    """Return up to `max_point_count` evenly spaced (step, value) points. Steps start at 1."""
    indices = np.unique(np.linspace(0, len(values) - 1, min(max_point_count, len(values))).round())
    points = [(int(index) + 1, float(values[int(index)])) for index in indices]
    return [(step, value) for step, value in points if math.isfinite(value)]


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed numerical libraries, by name."""
    version_by_name = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            version_by_name.setdefault(name, distribution.version)
    return version_by_name
