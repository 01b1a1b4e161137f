"""The metrics of each task, and the keys that model selection may tune."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Direction = Literal["min", "max"]


@dataclass(frozen=True)
class MetricSpec:
    """A task's metric names, without the `val_` or `test_` prefix, and its selection rule."""

    scores: tuple[str, ...]
    """Higher is better. The first is the primary score."""
    gaps: tuple[str, ...]
    """Lower is better."""
    displayed: tuple[str, ...]
    """The columns of summary tables."""
    constrained: tuple[str, ...]
    """The scores that an eligible candidate has within `tolerance` of the best candidate's."""
    tolerance: float
    criterion: tuple[str, ...]
    """The gaps whose sum the selected candidate minimizes among the eligible ones."""

    @property
    def directions(self) -> Mapping[str, Direction]:
        return {
            f"val_{name}": "max" if name in self.scores else "min"
            for name in (*self.scores, *self.gaps)
        }

    @property
    def objectives(self) -> Mapping[str, Direction]:
        """The default objectives of a search."""
        names = [f"val_{name}" for name in (self.scores[0], *self.criterion)]
        return {name: self.directions[name] for name in names}


_GROUP_SEPARATOR = "_of_group_"
_NODE_GAPS = ("delta_sp", "delta_eo", "delta_eo_pos")
_LINK_GAPS = ("dp_m", "eo_m", "dp_g", "eo_g", "dp_s", "eo_s")
NODE_METRICS = MetricSpec(
    scores=("accuracy", "auc", "f1_pos"),
    gaps=_NODE_GAPS,
    displayed=("accuracy", *_NODE_GAPS),
    constrained=("accuracy",),
    tolerance=0.02,
    criterion=("delta_sp", "delta_eo"),
)
LINK_METRICS = MetricSpec(
    scores=("auc", "accuracy"),
    gaps=_LINK_GAPS,
    displayed=("auc", *_LINK_GAPS),
    constrained=("auc", "accuracy"),
    tolerance=0.01,
    criterion=("dp_m",),
)


def get_metric_spec(keys: Collection[str]) -> MetricSpec:
    """Return the metrics of the task that a configuration with `keys` belongs to."""
    return NODE_METRICS if "model" in keys else LINK_METRICS


def get_group_metric_key(metric: str, group: int) -> str:
    """Return the metric key for a group index. MLflow rejects many characters of group names."""
    return f"{metric}{_GROUP_SEPARATOR}{group}"


def substitute_group_names(metrics: Mapping[str, float], groups: Sequence[str]) -> dict[str, float]:
    """Replace group indices in the keys of `metrics` by names, as in `test_accuracy[female]`."""
    named_metrics = {}
    for key, value in metrics.items():
        metric, separator, group = key.rpartition(_GROUP_SEPARATOR)
        named_metrics[f"{metric}[{groups[int(group)]}]" if separator else key] = value
    return named_metrics


def is_tunable(key: str) -> bool:
    """Return whether `key` is a hyperparameter. Data, methods and attacks are only compared."""
    choice_key, dot, _ = key.partition(".")
    return (
        bool(dot)
        and choice_key in ("model", "defense", "encoder", "decoder")
        and key not in ("encoder.lm", "decoder.edges")
    )
