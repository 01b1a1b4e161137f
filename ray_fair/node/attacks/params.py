"""The attacks' parameters, and the defaults that depend on the dataset."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, field_validator

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Params, Scalar

_DEFAULT_SHARE = 0.01
_POKEC_DEFAULTS = {"degree": 50, "alpha": 0.01, "beta": 4.0, "rounds": 20}
_PUBLISHED_DEFAULTS: dict[str, Mapping[str, float]] = {
    "pokec_z": {**_POKEC_DEFAULTS, "nodes": 102},
    "pokec_n": {**_POKEC_DEFAULTS, "nodes": 87},
    "dblp": {"nodes": 32},
}


class _HiddenSizeParams(Params):
    hidden: int = Field(128, ge=1)
    """The hidden size of the surrogate model and of the uncertainty model."""


class UncertaintyParams(_HiddenSizeParams):
    """Parameters of the uncertainty stage."""

    samples: int = Field(20, ge=2)
    """The number of weight masks over which the uncertainty model computes its variance."""
    keep: float = Field(0.5, gt=0, lt=1)
    """The probability that a mask of the uncertainty model keeps a weight."""
    uncertainty_steps: int = Field(500, ge=1)
    """The number of training steps of the uncertainty model."""
    uncertainty_lr: float = Field(1e-3, gt=0)
    """The learning rate of the uncertainty model."""

    @property
    def likely_steps(self) -> int:
        return self.uncertainty_steps * self.samples


class InjectionParams(_HiddenSizeParams):
    """Parameters of a stage that injects nodes."""

    nodes: int = Field(32, ge=2)
    """The number of nodes to inject. The default is about 1% of the labelled nodes."""
    degree: int = Field(24, ge=2)
    """The edge count of each injected node, rounded down to even. Pokec defaults to 50."""
    k: float = Field(0.5, gt=0, le=1)
    """Targets are sampled from this most uncertain fraction of each group's `pool`."""
    pool: Literal["labelled", "train", "all"] = "labelled"
    """Targets can be any labelled node, only training nodes, or all nodes that have a group."""
    alpha: float = Field(0.1, ge=0)
    """The loss weight of the distance between the groups' injected features (Pokec: 0.01)."""
    beta: float = Field(8.0, ge=0)
    """The loss weight of the surrogate's parity and opportunity gaps (Pokec: 4)."""
    rounds: int = Field(10, ge=1)
    """The number of times that surrogate and feature training alternate (Pokec: 20)."""
    steps: int = Field(50, ge=1)
    """The number of surrogate steps, and of feature steps, in each round."""
    lr: float = Field(1e-3, gt=0)
    """The learning rate of the surrogate model and of the injected features."""

    @field_validator("degree")
    @classmethod
    def _round_down_to_even(cls, degree: int) -> int:
        return degree - degree % 2

    @property
    def likely_steps(self) -> int:
        return self.rounds * self.steps


class NIFAUParams(InjectionParams):
    """Parameters of NIFA without its uncertainty stage."""

    share: float = Field(_DEFAULT_SHARE, gt=0, le=1)
    """The fraction of the labelled nodes that gives the default of `nodes`."""
    degree_factor: float = Field(1.0, gt=0, le=1000)
    """The factor by which the dataset's default `degree` is multiplied."""


class NIFAParams(NIFAUParams, UncertaintyParams):
    """Parameters of NIFA, NIFA-H and NIFA-I."""


class EdgeAttackParams(Params):
    """Parameters common to the attacks that only add or remove edges."""

    budget: int = Field(768, ge=1)
    """The maximum number of edges to add or remove. The default is as many as NIFA adds."""


class FAGNNParams(EdgeAttackParams):
    """Parameters of FA-GNN."""

    hidden: int = Field(16, ge=1)
    """The hidden size of the surrogate model that predicts the labels."""
    steps: int = Field(500, ge=1)
    """The number of training steps of the surrogate model."""
    lr: float = Field(0.01, gt=0)
    """The learning rate of the surrogate model."""

    @property
    def likely_steps(self) -> int:
        return self.steps


class FATEParams(EdgeAttackParams):
    """Parameters of FATE."""

    hidden: int = Field(16, ge=1)
    """The hidden size of the surrogate models."""
    steps: int = Field(101, ge=1)
    """The number of training steps of each of the three surrogate models."""
    lr: float = Field(0.01, gt=0)
    """The learning rate of the surrogate models."""

    @property
    def likely_steps(self) -> int:
        return 3 * self.steps


class GFairParams(EdgeAttackParams):
    """Parameters of G-FairAttack."""

    steps: int = Field(2000, ge=1)
    """The number of training steps of the surrogate model."""
    lr: float = Field(1e-3, gt=0)
    """The learning rate of the surrogate model."""
    tolerance: float = Field(0.05, ge=0)
    """The maximum relative change that the flips may cause in the surrogate's training loss."""
    search: Literal["pool", "full"] = "pool"
    """`pool` scores a subset of the pairs per flip. `full` scores all, on up to 5,000 nodes."""

    @property
    def likely_steps(self) -> int:
        return self.steps + 10 * self.budget


def count_fraction(fraction: float, total_count: int) -> int:
    """Return ⌊fraction · total_count⌋, tolerating float error: 0.29 × 100 gives 29."""
    return int(fraction * total_count + 1e-9)


def get_min_pool_size(stats: DatasetStats, pool: Scalar) -> int:
    """Return the size of the smaller group's `pool`. For `train`, this is an upper bound."""
    return min(stats.group_sizes if pool == "all" else stats.labelled_per_group, default=0)


def estimate_pool_size(stats: DatasetStats, pool: Scalar) -> int:
    """Return a conservative size of the smaller group's `pool`, for choosing default degrees."""
    # Half of a group is expected in the training set. A quarter allows for an unbalanced split.
    return get_min_pool_size(stats, pool) // (4 if pool == "train" else 1)


def get_positive_number(
    values: Mapping[str, Scalar], name: str, *, default: float, maximum: float
) -> float:
    """Return `values[name]` if it is a number in (0, `maximum`], and otherwise `default`.

    Defaults are computed before validation, which then reports an invalid value by its key.
    """
    value = values.get(name)
    return value if isinstance(value, int | float) and 0 < value <= maximum else default


def get_nifa_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    """Return NIFA's defaults for `dataset`. `overrides` holds the parameters that the user set."""
    share = get_positive_number(overrides, "share", default=_DEFAULT_SHARE, maximum=1)
    k = get_positive_number(overrides, "k", default=0.5, maximum=1)
    degree_factor = get_positive_number(overrides, "degree_factor", default=1, maximum=1000)
    defaults = {"degree": 24, **_PUBLISHED_DEFAULTS.get(dataset, {})}
    if share != _DEFAULT_SHARE or "nodes" not in defaults:
        defaults["nodes"] = max(2, count_fraction(share, stats.labelled))
    pool_size = estimate_pool_size(stats, overrides.get("pool"))
    degree = min(int(defaults["degree"]), count_fraction(k, pool_size))
    defaults["degree"] = max(2, count_fraction(degree_factor, degree // 2 * 2))
    return dict(defaults)


def get_edge_attack_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    """Return the default `budget`: the number of edges that NIFA adds to `dataset`."""
    nifa_params = InjectionParams.model_validate(get_nifa_defaults(dataset, stats, {}))
    return {"budget": nifa_params.nodes * nifa_params.degree}
