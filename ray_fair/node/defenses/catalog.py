"""The catalog of `defense` values, their parameters and the functions that plan their stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydantic import Field

from ray_fair.core.configuration import Configuration
from ray_fair.core.costs import Cost
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError
from ray_fair.core.registry import Scalar
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import Stage
from ray_fair.node.attacks.catalog import (
    get_injection_resources,
    plan_uncertainty,
    validate_injection_params,
)
from ray_fair.node.attacks.params import (
    InjectionParams,
    UncertaintyParams,
    count_fraction,
    estimate_pool_size,
    get_nifa_defaults,
    get_positive_number,
)
from ray_fair.node.method import NodeMethod


@dataclass(frozen=True, kw_only=True)
class Defense(NodeMethod):
    """A catalog entry of the `defense` key."""

    plan: Callable[[Configuration, Stage | None, int | None, int], Stage] | None = None
    """Maps (configuration, training attack, split, seed) to a stage that gives a `Protection`."""


class MaskingParams(UncertaintyParams):
    """Parameters of masking."""

    eta: float = Field(0.6, ge=0, lt=1)
    """The most uncertain fraction of the training nodes, which is excluded from the loss."""


class AntidoteParams(InjectionParams, UncertaintyParams):
    """Parameters of Antidote."""

    nodes: int = Field(300, ge=2)
    """The number of nodes to inject. The default is at most 10% of the labelled nodes."""
    degree: int = Field(100, ge=2)
    """The edge count of each injected node, rounded down to even. Small graphs get fewer."""
    k: float = Field(0.75, gt=0, le=1)
    """Targets are sampled from this most uncertain fraction of each group's `pool`."""
    alpha: float = Field(1.0, ge=0)
    """The loss weight of the distance between the groups' injected features."""
    beta: float = Field(1.0, ge=0)
    """The loss weight of the surrogate's parity and opportunity gaps, which are minimized."""


class BothParams(AntidoteParams, MaskingParams):
    """Parameters of masking followed by Antidote."""


def _get_antidote_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    published_params = AntidoteParams.model_validate({})
    k = get_positive_number(overrides, "k", default=published_params.k, maximum=1)
    pool_size = estimate_pool_size(stats, overrides.get("pool"))
    return {
        "nodes": max(2, min(published_params.nodes, stats.labelled // 10)),
        "degree": max(2, min(published_params.degree, count_fraction(k, pool_size))),
        "rounds": get_nifa_defaults(dataset, stats, {}).get("rounds", published_params.rounds),
    }


def _plan_defender_uncertainty(
    configuration: Configuration, attack: Stage | None, split: int | None, seed: int
) -> Stage:
    """Plan an uncertainty stage whose weight masks are independent of the attacker's."""
    params = configuration.choices["defense"].params
    return plan_uncertainty(configuration, params, split, derive_seed(seed, "defense"), attack)


def _plan_masking(
    configuration: Configuration, attack: Stage | None, split: int | None, seed: int
) -> Stage:
    params, stats = configuration.choices["defense"].params, configuration.dataset_stats
    # For a predefined split, this is an upper bound.
    train_count = stats.labelled if split is None else sum(stats.labelled_per_group) // 2
    if not count_fraction(1 - params.eta, train_count):
        raise InputError(
            f"defense.eta: {params.eta} masks every training node of {configuration.dataset}."
            " Decrease defense.eta."
        )
    if configuration.protocol == "paper" and (attack is None or "uncertainty" in attack.parents):
        # NIFA's code masks by the attacker's uncertainty. With equal parameters, the keys match.
        uncertainty = plan_uncertainty(configuration, params, split, seed)
    else:
        uncertainty = _plan_defender_uncertainty(configuration, attack, split, seed)
    return Stage(
        name="masking",
        entry=DEFENSES["masking"].entry,
        version=DEFENSES["masking"].version,
        settings={"eta": params.eta, "split": split},
        parents={"data": configuration.data, "uncertainty": uncertainty},
        cost=Cost(seconds=0.01),
    )


def _plan_antidote(
    configuration: Configuration, attack: Stage | None, split: int | None, seed: int
) -> Stage:
    params = validate_injection_params(configuration, "defense")
    parents = {
        "data": configuration.data,
        "uncertainty": _plan_defender_uncertainty(configuration, attack, split, seed),
    }
    if attack:
        parents["attack"] = attack
    if isinstance(configuration.choices["defense"].params, MaskingParams):
        parents["masking"] = _plan_masking(configuration, attack, split, seed)
    return Stage(
        name="antidote",
        entry=DEFENSES["antidote"].entry,
        version=f"{DEFENSES['antidote'].version}.{configuration.choices['defense'].method.version}",
        settings={"params": params, "split": split, "seed": seed},
        parents=parents,
        **get_injection_resources(configuration, params),
    )


DEFENSES = {
    "none": Defense(summary="No defense"),
    "masking": Defense(
        summary="Exclude the most uncertain training nodes from the loss (Luo et al. 2024)",
        params=MaskingParams,
        entry="ray_fair.node.defenses.masking:compute_protection",
        version=2,
        plan=_plan_masking,
    ),
    "antidote": Defense(
        summary="Inject nodes whose features decrease the fairness gaps (the NIFA reproduction)",
        params=AntidoteParams,
        defaults=_get_antidote_defaults,
        entry="ray_fair.node.defenses.antidote:compute_protections",
        version=2,
        plan=_plan_antidote,
        needs_two_groups=True,
    ),
    "both": Defense(
        summary="Masking, then Antidote on the remaining training nodes",
        params=BothParams,
        defaults=_get_antidote_defaults,
        plan=_plan_antidote,
        needs_two_groups=True,
    ),
}
