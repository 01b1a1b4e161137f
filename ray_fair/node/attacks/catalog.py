"""The catalog of `attack` values, and the functions that plan their stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import comb, prod
from typing import Any

from ray_fair.core.configuration import Choice, Configuration
from ray_fair.core.costs import FLOAT_BYTES, CostModel, choose_cpu_pack_size
from ray_fair.core.errors import InputError
from ray_fair.core.registry import select_params
from ray_fair.core.stages import Stage, compute_digest
from ray_fair.node.attacks.params import (
    FAGNNParams,
    FATEParams,
    GFairParams,
    InjectionParams,
    NIFAParams,
    NIFAUParams,
    UncertaintyParams,
    count_fraction,
    get_edge_attack_defaults,
    get_min_pool_size,
    get_nifa_defaults,
)
from ray_fair.node.method import NodeMethod

UNCERTAINTY_VERSION = 2
# Cost models of the two stages that NIFA, its variants and Antidote consist of.
_UNCERTAINTY_COST_MODEL = CostModel(0.71, 0.035, 0.044, 1.5)
_INJECTION_COST_MODEL = CostModel(1.8, 0.05, 0.06, 2.7)
# `search: full` allocates a few floats per node pair, which is about 1 GiB at this node count.
_MAX_FULL_SEARCH_NODE_COUNT = 5000
# GPU memory multipliers. The hidden layer is stored with two gradients, and an input-sized tensor
# with its mask, its masked copy and their temporaries.
_DEVICE_COPIES_OF_HIDDEN_LAYER = 3
_DEVICE_COPIES_OF_INPUT = 8


@dataclass(frozen=True, kw_only=True)
class Attack(NodeMethod):
    """A catalog entry of the `attack` key."""

    plan: Callable[[Configuration, Choice, int | None, int], Stage] | None = None
    """Maps (configuration, choice, split, seed) to a stage whose output is an `Edit`."""


def _get_pack_arguments(
    configuration: Configuration, shared_params: Mapping[str, Any], width: int
) -> dict[str, Any]:
    """Return `Stage.pack` and `Stage.pack_size`, for a hidden layer of `width` units."""
    stats = configuration.dataset_stats
    return {
        # The data stage's key is omitted, so that embeddings of different seeds share a pack.
        "pack": compute_digest([configuration.dataset, repr(stats), shared_params]),
        "pack_size": choose_cpu_pack_size(stats, width),
    }


def plan_uncertainty(
    configuration: Configuration,
    params: UncertaintyParams,
    split: int | None,
    seed: int,
    attack: Stage | None = None,
) -> Stage:
    """Plan the stage that computes the uncertainty of every node.

    Args:
        configuration: The run's configuration. Under `paper`, the model is fitted to all labels.
        params: Only the fields of `UncertaintyParams` enter the key, so attacks and defenses that
            differ in other parameters share the stage.
        split: The split's seed, or None for the dataset's predefined split.
        seed: The seed of the initial weights and the masks.
        attack: The stage whose edit is applied to the graph first, or None for the clean graph.
    """
    uses_all_labels, stats = configuration.protocol == "paper", configuration.dataset_stats
    stage_params = select_params(UncertaintyParams, params)
    width = stage_params.samples * stage_params.hidden
    cost = _UNCERTAINTY_COST_MODEL.estimate_cost(stage_params, stats)
    floats_per_unit = (
        _DEVICE_COPIES_OF_HIDDEN_LAYER * stats.nodes + _DEVICE_COPIES_OF_INPUT * stats.features
    )
    parents = {"data": configuration.data} | ({"attack": attack} if attack else {})
    return Stage(
        name="uncertainty",
        entry="ray_fair.node.attacks.uncertainty:compute_uncertainties",
        version=UNCERTAINTY_VERSION,
        settings={
            "params": stage_params,
            "every_label": uses_all_labels,
            "split": None if uses_all_labels else split,
            "seed": seed,
        },
        parents=parents,
        cost=replace(
            cost,
            memory=max(cost.memory, int(FLOAT_BYTES * width * stats.features * stage_params.keep)),
            device_memory=cost.device_memory + FLOAT_BYTES * width * floats_per_unit,
            disk=FLOAT_BYTES * stats.nodes,
        ),
        pack_order=compute_digest([parent.key for parent in parents.values()]),
        **_get_pack_arguments(
            configuration, stage_params.model_dump(exclude={"uncertainty_lr"}), width
        ),
    )


def validate_injection_params(configuration: Configuration, key: str) -> InjectionParams:
    """Return the injection parameters of the method that `key` (`attack` or `defense`) selects.

    Raises:
        InputError: If `degree` exceeds the smaller group's candidate count, or `nodes` exceeds the
            dataset's node count.
    """
    params, stats = (
        select_params(InjectionParams, configuration.choices[key].params),
        configuration.dataset_stats,
    )
    candidate_count = count_fraction(params.k, get_min_pool_size(stats, params.pool))
    if params.degree > candidate_count:
        raise InputError(
            f"{key}.degree: {params.degree} is more than the {candidate_count} candidate targets in"
            f" the smaller group of {configuration.dataset}. Decrease {key}.degree, increase"
            f" {key}.k or choose a larger {key}.pool."
        )
    if params.nodes > stats.nodes:
        raise InputError(
            f"{key}.nodes: {params.nodes} is more than the {stats.nodes} nodes of"
            f" {configuration.dataset}. Decrease {key}.nodes."
        )
    return params


def get_injection_resources(
    configuration: Configuration, params: InjectionParams
) -> dict[str, Any]:
    """Return the `Stage` arguments `cost`, `pack`, `pack_size` and `pack_order` of an injection."""
    cost = _INJECTION_COST_MODEL.estimate_cost(params, configuration.dataset_stats)
    feature_bytes = FLOAT_BYTES * params.nodes * configuration.dataset_stats.features
    shared_params = params.model_dump(include={"hidden", "nodes", "rounds", "steps"})
    return {
        "cost": replace(
            cost,
            memory=max(cost.memory, 4 * feature_bytes),
            device_memory=cost.device_memory + _DEVICE_COPIES_OF_INPUT * feature_bytes,
            disk=feature_bytes,
        ),
        "pack_order": configuration.data.key,
        **_get_pack_arguments(configuration, shared_params, params.hidden),
    }


def _create_edge_attack_stage(
    configuration: Configuration, choice: Choice, **settings: Any
) -> Stage:
    return Stage(
        name=choice.name,
        entry=choice.method.entry,
        version=choice.method.version,
        settings={"params": choice.params, **settings},
        parents={"data": configuration.data},
        cost=choice.method.cost_model.estimate_cost(choice.params, configuration.dataset_stats),
    )


def _plan_nifa(
    configuration: Configuration,
    choice: Choice,
    split: int | None,
    seed: int,
    *,
    mixes_groups: bool = False,
    is_single_round: bool = False,
) -> Stage:
    params = validate_injection_params(configuration, "attack")
    if is_single_round:
        params = params.model_copy(update={"rounds": 1, "steps": params.rounds * params.steps})
    parents = {"data": configuration.data}
    if isinstance(choice.params, UncertaintyParams):
        parents["uncertainty"] = plan_uncertainty(configuration, choice.params, split, seed)
    return Stage(
        name=choice.name,
        entry=choice.method.entry,
        version=choice.method.version,
        settings={"params": params, "mixed": mixes_groups, "split": split, "seed": seed},
        parents=parents,
        **get_injection_resources(configuration, params),
    )


def _check_edge_budget(
    configuration: Configuration, edge_budget: int, pair_count: int, pair_description: str
) -> None:
    if edge_budget > pair_count:
        raise InputError(
            f"attack.budget: {edge_budget} is more than the {pair_count} {pair_description} in"
            f" {configuration.dataset}. Decrease attack.budget."
        )


def _plan_fagnn(
    configuration: Configuration, choice: Choice, split: int | None, seed: int
) -> Stage:
    pair_count = prod(configuration.dataset_stats.group_sizes)
    _check_edge_budget(
        configuration, choice.params.budget, pair_count, "pairs across the two groups"
    )
    return _create_edge_attack_stage(configuration, choice, split=split, seed=seed)


def _plan_edge_flips(
    configuration: Configuration, choice: Choice, split: int | None, seed: int
) -> Stage:
    pair_count = comb(configuration.dataset_stats.nodes, 2)
    _check_edge_budget(configuration, choice.params.budget, pair_count, "pairs of nodes")
    return _create_edge_attack_stage(
        configuration, choice, protocol=configuration.protocol, split=split, seed=seed
    )


def _plan_gfair(
    configuration: Configuration, choice: Choice, split: int | None, seed: int
) -> Stage:
    node_count = configuration.dataset_stats.nodes
    if choice.params.search == "full" and node_count > _MAX_FULL_SEARCH_NODE_COUNT:
        raise InputError(
            f"attack.search: full takes at most {_MAX_FULL_SEARCH_NODE_COUNT} nodes, and"
            f" {configuration.dataset} has {node_count}. Set attack.search to pool."
        )
    return _plan_edge_flips(configuration, choice, split, seed)


_define_nifa_variant = partial(
    Attack,
    params=NIFAParams,
    defaults=get_nifa_defaults,
    entry="ray_fair.node.attacks.nifa:compute_edits",
    version=2,
    plan=_plan_nifa,
    needs_two_groups=True,
)
_define_edge_attack = partial(
    Attack,
    version=2,
    defaults=get_edge_attack_defaults,
    needs_two_classes=True,
    needs_two_groups=True,
)

ATTACKS = {
    "none": Attack(summary="No attack: the graph is unchanged"),
    "nifa": _define_nifa_variant(
        summary="Node injection at uncertain nodes, with optimized features (Luo et al. 2024)"
    ),
    "nifa_u": _define_nifa_variant(
        summary="NIFA with random targets instead of uncertain ones", params=NIFAUParams
    ),
    "nifa_h": _define_nifa_variant(
        summary="NIFA with each injected node connected to both groups",
        plan=partial(_plan_nifa, mixes_groups=True),
    ),
    "nifa_i": _define_nifa_variant(
        summary="NIFA with one long round instead of alternating rounds",
        plan=partial(_plan_nifa, is_single_round=True),
    ),
    "fagnn": _define_edge_attack(
        summary="FA-GNN: random edges across label and group (Hussain et al. 2022)",
        params=FAGNNParams,
        entry="ray_fair.node.attacks.fagnn:compute_edit",
        cost_model=CostModel(0.63, 0.11, 0.25, 2.6),
        plan=_plan_fagnn,
    ),
    "fate": _define_edge_attack(
        summary="FATE: edge flips along the gradient of a surrogate's bias (Kang et al. 2024)",
        params=FATEParams,
        entry="ray_fair.node.attacks.fate:compute_edit",
        cost_model=CostModel(1.4, 0.18, 1.6, 15),
        plan=_plan_edge_flips,
    ),
    "gfair": _define_edge_attack(
        summary="G-FairAttack: greedy edge flips at a bounded surrogate loss (Zhang et al. 2024)",
        params=GFairParams,
        entry="ray_fair.node.attacks.gfair.attack:compute_edit",
        cost_model=CostModel(1.5, 0.0077, 0.0083, 0.77),
        plan=_plan_gfair,
    ),
}
