"""Estimate the time, disk space and memory that the remaining work of a sweep requires."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ray_fair.core.results import Result
from ray_fair.core.stages import Stage, compute_digest
from ray_fair.plugins.dependencies import get_call
from ray_fair.spaces.packs import group_members

_RECORD_BYTES = 60_000
"""The size of a run's result in the store plus its rows in MLflow."""
_RECORD_SECONDS = 0.1


@dataclass(frozen=True)
class ResourceEstimate:
    seconds: float
    is_measured: bool
    """At least 90% of `seconds` is calibrated on finished work of the same method and data."""
    disk_bytes: int
    memory_bytes: int


def estimate_resources(
    pending: Sequence[Stage], finished: Iterable[tuple[Stage, Result]]
) -> ResourceEstimate:
    """Sum the predicted costs of `pending`, calibrated on `finished` stages of the same kind."""
    results = {stage.key: (stage, result) for stage, result in finished}.values()
    predicted = _predict_seconds(stage for stage, _ in results)
    actual: dict[Hashable, float] = defaultdict(float)
    for stage, result in results:
        actual[_get_kind(stage)] += result.worker_seconds
    measured = unmeasured = 0.0
    for kind, seconds in _predict_seconds(pending).items():
        if predicted.get(kind):
            measured += seconds * actual[kind] / predicted[kind]
        else:
            unmeasured += seconds
    return ResourceEstimate(
        seconds=measured + unmeasured + _RECORD_SECONDS * len(pending),
        is_measured=measured >= 9 * unmeasured,
        disk_bytes=sum(stage.cost.disk + _RECORD_BYTES for stage in pending),
        memory_bytes=max((stage.cost.memory for stage in pending), default=0),
    )


def _predict_seconds(stages: Iterable[Stage]) -> dict[Hashable, float]:
    seconds: dict[Hashable, float] = defaultdict(float)
    for stage, *_ in group_members({stage.key: stage for stage in stages}.values()):
        seconds[_get_kind(stage)] += stage.cost.seconds
    return seconds


def _get_kind(stage: Stage) -> Hashable:
    method = stage.settings.get("model") or stage.settings.get("decoder")
    call, data = get_call(stage), stage.parents.get("data")
    return stage.name, compute_digest(call.source) if call else method, data and data.key
