"""The catalog of node models: the values of `model`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ray_fair.core.costs import CostModel, choose_cpu_pack_size
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Params, Scalar
from ray_fair.node.method import NodeMethod
from ray_fair.node.models.params import (
    APPNPParams,
    FairGATParams,
    FairGNNParams,
    FairSINParams,
    FairVGNNParams,
    LayeredParams,
    MLPParams,
    SGCParams,
)

_POKEC_DATASETS = ("pokec_z", "pokec_n")
# The trainer applies these per run, so they may differ within a pack for every model.
_TRAINER_PARAMETERS = (
    "lr",
    "weight_decay",
    "selection",
    "tolerance",
    "fairness_weight",
    "patience",
    "min_epochs",
)


def _get_pack_size(params: Any, stats: DatasetStats) -> int:
    hidden_width = getattr(params, "hidden", 0) * (getattr(params, "layers", 2) - 1)
    return choose_cpu_pack_size(stats, hidden_width)


def _get_fairvgnn_pack_size(params: FairVGNNParams, stats: DatasetStats) -> int:
    """Return at least 6, since runs on one graph share products. Six Pokec graphs use 1.3 GiB."""
    return max(6, _get_pack_size(params, stats))


@dataclass(frozen=True, kw_only=True)
class Victim(NodeMethod):
    """The catalog entry of a victim model. `entry` names a subclass of `NodeModel`."""

    hyperparameters: tuple[str, ...] = ()
    """The model-specific parameters whose values may differ between the runs of a pack."""
    renumbers_nodes: bool = False
    """Whether to reorder nodes for CPU cache locality, which helps whole-graph epochs."""
    get_cpu_pack_size: Callable[[Any, DatasetStats], int] = _get_pack_size
    """Returns the maximum number of runs in a CPU pack, from the parameters and dataset sizes."""

    def get_shared_parameters(self, params: Params) -> dict[str, Scalar]:
        """Return the `params` that determine shapes and step counts, which a pack must share."""
        return params.model_dump(exclude={*_TRAINER_PARAMETERS, *self.hyperparameters})


def _get_epoch_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    return {"epochs": 1000} if dataset in _POKEC_DATASETS else {}


def _get_fairvgnn_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    """Return the values in Table 2 of the NIFA reproduction. Other datasets use DBLP's."""
    step_counts = {"pokec_z": {"g_epochs": 10}, "pokec_n": {"d_epochs": 5, "c_epochs": 10}}
    return {**_get_epoch_defaults(dataset, stats, overrides), **step_counts.get(dataset, {})}


def _get_fairgnn_defaults(
    dataset: str, stats: DatasetStats, overrides: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    """Return the values in the authors' repository."""
    defaults_by_dataset: dict[str, dict[str, Scalar]] = {
        "pokec_z": {"alpha": 10.0, "epochs": 800, "min_accuracy": 0.69, "min_auc": 0.76},
        "pokec_n": {"epochs": 1800},
    }
    return defaults_by_dataset.get(dataset, {})


VICTIMS = {
    "gcn": Victim(
        summary="A graph convolutional network (Kipf and Welling 2017)",
        params=LayeredParams,
        entry="ray_fair.node.models.gcn:GCN",
        version=2,
        cost_model=CostModel(0.46, 0.054, 0.01, 4.2),
        defaults=_get_epoch_defaults,
    ),
    "graphsage": Victim(
        summary="GraphSAGE with mean aggregation and no neighbour sampling (Hamilton et al. 2017)",
        params=LayeredParams,
        entry="ray_fair.node.models.graphsage:GraphSAGE",
        version=2,
        cost_model=CostModel(0.58, 0.087, 0.033, 3),
        defaults=_get_epoch_defaults,
    ),
    "appnp": Victim(
        summary="An MLP whose logits are propagated for one step (Gasteiger et al. 2019)",
        params=APPNPParams,
        entry="ray_fair.node.models.appnp:APPNP",
        version=2,
        cost_model=CostModel(0.37, 0.14, 0.28, 7.3),
        defaults=_get_epoch_defaults,
    ),
    "sgc": Victim(
        summary="Logistic regression on propagated features (Wu et al. 2019)",
        params=SGCParams,
        entry="ray_fair.node.models.sgc:SGC",
        version=2,
        cost_model=CostModel(0.25, 0.17, 0.56, 11),
        defaults=_get_epoch_defaults,
    ),
    "gat": Victim(
        summary="A graph attention network with one head (Veličković et al. 2018)",
        params=LayeredParams,
        entry="ray_fair.node.models.gat:GAT",
        version=2,
        cost_model=CostModel(0.48, 0.063, 1.8, 0),
        defaults=_get_epoch_defaults,
    ),
    "mlp": Victim(
        summary="A multilayer perceptron that ignores the edges",
        params=MLPParams,
        entry="ray_fair.node.models.mlp:MLP",
        version=2,
        cost_model=CostModel(1.4, 0.0068, 0.016, 0),
    ),
    "fairgnn": Victim(
        summary="A GAT with adversarial debiasing and estimated groups (Dai and Wang 2021)",
        params=FairGNNParams,
        entry="ray_fair.node.models.fairgnn:FairGNN",
        version=3,
        renumbers_nodes=True,
        hyperparameters=("alpha", "beta", "min_accuracy", "min_auc"),
        cost_model=CostModel(4.5, 0.12, 2, 6.1),
        defaults=_get_fairgnn_defaults,
        needs_two_classes=True,
        needs_two_groups=True,
    ),
    "fairvgnn": Victim(
        summary="A GCN with adversarial feature masks and weight clipping (Wang et al. 2022)",
        params=FairVGNNParams,
        entry="ray_fair.node.models.fairvgnn:FairVGNN",
        version=3,
        hyperparameters=("eps", "density"),
        cost_model=CostModel(0.33, 0.012, 0, 0.27),
        defaults=_get_fairvgnn_defaults,
        needs_two_classes=True,
        needs_two_groups=True,
        get_cpu_pack_size=_get_fairvgnn_pack_size,
    ),
    "fairsin": Victim(
        summary="A GCN that adds estimated features of other-group neighbours (Yang et al. 2024)",
        params=FairSINParams,
        entry="ray_fair.node.models.fairsin:FairSIN",
        version=3,
        hyperparameters=("delta",),
        cost_model=CostModel(2.8, 0.031, 0.036, 8.1),
        needs_two_classes=True,
        needs_two_groups=True,
    ),
    "fairgat": Victim(
        summary="A GAT with a fixed attention weight on inter-group edges (Kose and Shen 2024)",
        params=FairGATParams,
        entry="ray_fair.node.models.fairgat:FairGAT",
        version=2,
        renumbers_nodes=True,
        hyperparameters=("alpha_max", "eta"),
        cost_model=CostModel(2.2, 0.062, 2.2, 68),
        is_reconstruction=True,
        needs_two_groups=True,
    ),
}
