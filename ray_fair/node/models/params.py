"""The parameters of the node models. The catalog overrides some defaults on the Pokec datasets."""

from typing import Literal

from pydantic import Field

from ray_fair.core.registry import Params

SelectionRuleName = Literal["accuracy", "loss", "last", "gaps", "utility", "near_best"]


def _get_unused_single_layer_parameters(layer_count: int, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, "layers=2 or more") if layer_count == 1 else {}


class NodeTrainingParams(Params):
    """The optimizer and epoch selection parameters of every node model."""

    epochs: int = Field(500, ge=1)
    """The model trains for this many epochs."""
    lr: float = Field(1e-3, gt=0)
    """Adam uses this learning rate."""
    weight_decay: float = Field(0.0, ge=0)
    """Adam applies this L2 penalty to all parameters."""
    selection: SelectionRuleName = "accuracy"
    """This rule selects the tested epoch: accuracy, loss, last, gaps, utility or near_best."""
    tolerance: float = Field(0.02, ge=0, le=1)
    """With `selection` gaps or utility, the selected epoch's validation accuracy may be at most
    this far below that of the most accurate qualified epoch.
    """
    fairness_weight: float = Field(1.0, ge=0)
    """With `selection` utility, the validation fairness gaps are multiplied by this weight."""

    @property
    def likely_steps(self) -> int:
        return self.epochs

    def get_unused_parameters(self) -> dict[str, str]:
        rules_by_parameter = {"tolerance": ("gaps", "utility"), "fairness_weight": ("utility",)}
        return {
            name: f"selection={' or '.join(rule_names)}"
            for name, rule_names in rules_by_parameter.items()
            if self.selection not in rule_names
        }


class EarlyStoppingParams(NodeTrainingParams):
    """The parameters of a model that stops early."""

    epochs: int = Field(500, ge=1)
    """The model trains for at most this many epochs. On Pokec, the default is 1,000."""
    patience: int = Field(50, ge=1)
    """Training stops after this many epochs without an improvement in validation accuracy, or in
    validation loss with `selection` loss.
    """
    min_epochs: int = Field(200, ge=0)
    """Training stops early only at an epoch whose zero-based index exceeds this value."""

    @property
    def likely_steps(self) -> int:
        return min(self.epochs, self.min_epochs + 2 * self.patience)


class LayeredParams(EarlyStoppingParams):
    """The parameters of `gcn`, `graphsage` and `gat`."""

    hidden: int = Field(128, ge=1)
    """Each hidden layer has this many units."""
    layers: int = Field(2, ge=1)
    """The model has this many message-passing layers."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability follows each hidden layer."""

    def get_unused_parameters(self) -> dict[str, str]:
        return super().get_unused_parameters() | _get_unused_single_layer_parameters(
            self.layers, "hidden", "dropout"
        )


class APPNPParams(EarlyStoppingParams):
    """The parameters of `appnp`."""

    hidden: int = Field(128, ge=1)
    """Each of the `layers` − 1 hidden layers has this many units."""
    layers: int = Field(1, ge=1)
    """This many linear layers precede the single propagation step."""
    teleport: float = Field(0.2, ge=0, le=1)
    """A node keeps this fraction of its own logits, and the rest comes from propagation."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability is applied to each linear layer's input."""

    def get_unused_parameters(self) -> dict[str, str]:
        return super().get_unused_parameters() | _get_unused_single_layer_parameters(
            self.layers, "hidden"
        )


class SGCParams(EarlyStoppingParams):
    """The parameters of `sgc`."""

    layers: int = Field(1, ge=1)
    """The features are propagated over this many hops."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability is applied to the propagated features."""


class MLPParams(NodeTrainingParams):
    """The parameters of `mlp`."""

    hidden: int = Field(200, ge=1)
    """Each hidden layer has this many units."""
    layers: int = Field(2, ge=1)
    """The model has this many linear layers."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """Dropout with this probability follows each hidden layer."""

    def get_unused_parameters(self) -> dict[str, str]:
        return super().get_unused_parameters() | _get_unused_single_layer_parameters(
            self.layers, "hidden", "dropout"
        )


class FairGATParams(NodeTrainingParams):
    """The parameters of `fairgat`."""

    lr: float = Field(5e-3, gt=0)
    """Adam uses this learning rate."""
    weight_decay: float = Field(5e-4, ge=0)
    """Adam applies this L2 penalty to all parameters."""
    hidden: int = Field(128, ge=1)
    """Each attention layer has this many units."""
    layers: int = Field(2, ge=1)
    """This many attention layers precede the linear classifier."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability follows each attention layer."""
    alpha_max: float = Field(0.75, ge=0, le=1)
    """A node's attention weights on neighbours in the other group sum to at most this value."""
    eta: float = Field(1.0, gt=0)
    """Each hidden channel is scaled to this standard deviation."""


class FairGNNParams(NodeTrainingParams):
    """The parameters of `fairgnn`."""

    epochs: int = Field(2000, ge=1)
    """The model trains for this many epochs. The default is 800 on Pokec-z, 1,800 on Pokec-n."""
    lr: float = Field(1e-3, gt=0)
    """The backbone, the adversary and the group estimator use this learning rate."""
    weight_decay: float = Field(1e-5, ge=0)
    """The backbone, the adversary and the group estimator use this L2 penalty."""
    selection: SelectionRuleName = "gaps"
    """This rule selects the tested epoch: accuracy, loss, last, gaps, utility or near_best."""
    alpha: float = Field(4.0, ge=0)
    """The loss weights the prediction-group covariance by this. On Pokec-z, the default is 10."""
    beta: float = Field(0.01, ge=0)
    """The adversary's loss is subtracted from the model's loss with this weight."""
    estimator_epochs: int = Field(800, ge=1)
    """The group estimator is pre-trained for this many epochs."""
    hidden: int = Field(128, ge=1)
    """Each layer of the backbone and of the group estimator has this many units."""
    layers: int = Field(2, ge=2)
    """The backbone has this many attention layers."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """Dropout with this probability is applied to each attention layer's input and to the group
    estimator's hidden layer.
    """
    min_accuracy: float = Field(0.688, ge=0, le=1)
    """With `protocol` paper, the selected epoch's validation accuracy must exceed this value. On
    Pokec-z, the default is 0.69.
    """
    min_auc: float = Field(0.745, ge=0, le=1)
    """With `protocol` paper, the selected epoch's validation AUC must exceed this value. On
    Pokec-z, the default is 0.76.
    """

    @property
    def likely_steps(self) -> int:
        return self.epochs + self.estimator_epochs // 4

    def get_unused_parameters(self) -> dict[str, str]:
        thresholds = () if self.selection == "gaps" else ("min_accuracy", "min_auc")
        return super().get_unused_parameters() | dict.fromkeys(thresholds, "selection=gaps")


class FairVGNNParams(NodeTrainingParams):
    """The parameters of `fairvgnn`."""

    epochs: int = Field(500, ge=1)
    """The model trains for this many epochs. On Pokec, the default is 1,000."""
    selection: SelectionRuleName = "utility"
    """This rule selects the tested epoch: accuracy, loss, last, gaps, utility or near_best."""
    eps: float = Field(1.0, gt=0)
    """Each feature's encoder weights are clipped to ± `eps` times that feature's mean mask."""
    d_epochs: int = Field(10, ge=0)
    """Each epoch takes this many discriminator steps. On Pokec-n, the default is 5."""
    g_epochs: int = Field(5, ge=0)
    """Each epoch takes this many generator steps. On Pokec-z, the default is 10."""
    c_epochs: int = Field(5, ge=1)
    """Each epoch takes this many classifier steps. On Pokec-n, the default is 10."""
    hidden: int = Field(128, ge=1)
    """The encoder has this many output units."""
    masks: int = Field(10, ge=1)
    """Each loss is averaged over this many feature masks."""
    density: float = Field(0.5, ge=0)
    """The generator's penalty for masking out features has this weight."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability is applied to the propagated features."""

    @property
    def likely_steps(self) -> int:
        return self.epochs * (self.d_epochs + self.g_epochs + self.c_epochs)


class FairSINParams(NodeTrainingParams):
    """The parameters of `fairsin`."""

    epochs: int = Field(150, ge=1)
    """The model trains for this many epochs."""
    weight_decay: float = Field(1e-3, ge=0)
    """Adam applies this L2 penalty to the neighbour estimator only."""
    selection: SelectionRuleName = "utility"
    """This rule selects the tested epoch: accuracy, loss, last, gaps, utility or near_best."""
    delta: float = Field(4.0, ge=0)
    """The estimated features of a node's other-group neighbours are added with this weight."""
    m_epochs: int = Field(20, ge=0)
    """Each epoch takes this many steps on the MLP that estimates those neighbour features."""
    c_epochs: int = Field(10, ge=1)
    """Each epoch takes this many classifier steps."""
    d_epochs: int = Field(5, ge=0)
    """Each epoch takes this many discriminator steps."""
    hidden: int = Field(128, ge=1)
    """The encoder and each hidden layer of the neighbour estimator have this many units."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout with this probability is applied to the propagated features."""

    @property
    def likely_steps(self) -> int:
        return self.epochs * (self.m_epochs + self.c_epochs + self.d_epochs)
