"""Plans node classification: optional attack and defense stages, then the training stage."""

from collections.abc import Mapping

from ray_fair.core.configuration import Configuration
from ray_fair.core.errors import InputError
from ray_fair.core.registry import Catalog, Scalar
from ray_fair.core.stages import TrainingStage, compute_digest
from ray_fair.node.attacks.catalog import ATTACKS
from ray_fair.node.defenses.catalog import DEFENSES
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.settings import SETTINGS

CATALOGS: dict[str, Catalog] = {
    "model": VICTIMS,
    "attack": ATTACKS,
    "setting": SETTINGS,
    "defense": DEFENSES,
}
DEFAULT_CHOICES = {"model": "gcn", "attack": "none", "setting": "poisoning", "defense": "none"}

PAPER_SPLIT_SEED = 0
# Increment `VERSION`, which is part of every node run's key, when a node metric changes.
VERSION = 2
# The version of the epoch selection rules that read the fairness gaps.
FAIR_SELECTION_VERSION = 2

_FAIR_SELECTION_RULES = ("gaps", "utility", "near_best")
_DATASETS_WITH_LABEL_AS_GROUP = ("cora", "citeseer", "pubmed")


def canonicalize_point(point: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return a copy of `point`. Without an attack, `setting` is reset since it has no effect."""
    if point["attack"] == "none":
        return {**point, "setting": DEFAULT_CHOICES["setting"]}
    return dict(point)


def plan_run(configuration: Configuration, seed: int) -> TrainingStage:
    """Return the training stage of one run, with its attack and defense stages as parents.

    Raises:
        InputError: If the dataset is unsuitable for node classification or for a chosen method, or
            a budget exceeds the size of the graph.
    """
    _validate_dataset(configuration)
    model, attack, setting, defense = (configuration.choices[key] for key in CATALOGS)
    split_seed = _get_split_seed(configuration, seed)
    # Runs with equal `training_inputs` share one trained model, whatever graph they are tested on.
    parents, training_inputs = {"data": configuration.data}, {"data": configuration.data}
    if attack.method.plan:
        parents["attack"] = attack.method.plan(configuration, attack, split_seed, seed)
        if setting.method.attacks_training:
            training_inputs["attack"] = parents["attack"]
    if defense.method.plan:
        training_inputs["defense"] = defense.method.plan(
            configuration, training_inputs.get("attack"), split_seed, seed
        )

    model_spec, params = model.get_worker_arguments(configuration.dataset_stats)
    shared_settings = {
        "model": model_spec,
        "protocol": configuration.protocol,
        "split": split_seed,
        "seed": seed,
    }
    if getattr(params, "selection", None) in _FAIR_SELECTION_RULES:
        shared_settings["selection_version"] = FAIR_SELECTION_VERSION
    graph_keys = [parent.key for parent in training_inputs.values()]
    shared_fit_key = compute_digest([shared_settings, params, graph_keys])
    if model.method.bind:
        # A user-defined model is not batched, so each trained model has its own pack.
        pack_key = shared_fit_key
    else:
        shared_params = model.method.get_shared_parameters(params)
        # The data stage's key is omitted, so that embeddings of different seeds share a pack.
        data_signature = (
            configuration.dataset,
            repr(configuration.dataset_stats),
            split_seed is None,
        )
        pack_key = compute_digest(
            [model_spec, shared_params, data_signature, configuration.protocol]
        )
    return TrainingStage(
        name="node",
        entry="ray_fair.pipelines.node_run:train_pack",
        version=f"{VERSION}.{model.method.version}",
        settings={**shared_settings, "params": params, "setting": setting.name},
        parents=parents | training_inputs,
        cost=model.method.cost_model.estimate_cost(params, configuration.dataset_stats),
        split=split_seed,
        pack=pack_key,
        pack_size=model.method.get_cpu_pack_size(params, configuration.dataset_stats),
        pack_order=compute_digest(graph_keys),
        shared_fit=shared_fit_key,
    )


def _get_split_seed(configuration: Configuration, seed: int) -> int | None:
    if configuration.split_seed is not None:
        return configuration.split_seed
    if configuration.dataset_stats.has_split:
        return None
    return PAPER_SPLIT_SEED if configuration.protocol == "paper" else seed


def _validate_dataset(configuration: Configuration) -> None:
    dataset, stats = configuration.dataset, configuration.dataset_stats
    if dataset in _DATASETS_WITH_LABEL_AS_GROUP:
        raise InputError(
            f"dataset: in {dataset} the label is the sensitive attribute, so node fairness metrics"
            " are meaningless. Choose another dataset, or set decoder instead of model to predict"
            " links."
        )
    if stats.classes < 2:
        raise InputError(
            f"dataset: {dataset} has {stats.classes} classes. A model needs at least 2."
        )
    if not stats.features:
        raise InputError(f"dataset: {dataset} has no feature column. A model needs at least 1.")
    if (eligible_count := sum(stats.labelled_per_group)) < 4:
        raise InputError(
            f"dataset: {dataset} has {eligible_count} nodes with both a label and a group."
            " A split needs at least 4."
        )
    for key, choice in configuration.choices.items():
        for unit, actual_count, needs_two in (
            ("classes", stats.classes, choice.method.needs_two_classes),
            ("groups", len(stats.group_sizes), choice.method.needs_two_groups),
        ):
            if needs_two and actual_count != 2:
                raise InputError(
                    f"{key}: {choice.name} needs exactly two {unit}, and {dataset} has"
                    f" {actual_count}."
                    f" Choose another {key}, or merge the {unit} into two."
                )
