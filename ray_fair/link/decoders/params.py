"""The parameters of the decoders."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ray_fair.core.registry import Params, Scalar

EdgeSampling = Literal["all", "dropedge", "fairdrop"]
_PER_RUN_PARAMETERS = {
    "lr",
    "weight_decay",
    "selection",
    "delta",
    "edge_dropout",
    "embedding_diversity",
    "layer_diversity",
    "expert_diversity",
}


class TrainingParams(Params):
    lr: float = Field(1e-3, gt=0)
    """Adam uses this learning rate."""
    weight_decay: float = Field(0.0, ge=0)
    """Adam applies this L2 penalty to the weights."""
    epochs: int = Field(500, ge=1)
    """The decoder takes this many full-batch steps, each with new negative pairs."""
    selection: Literal["auc", "loss", "last"] = "auc"
    """A run keeps the epoch with the best validation `auc` or `loss`, or the `last` epoch."""
    edges: EdgeSampling = "all"
    """An epoch trains on `all` edges or on a sample. Evaluation always uses all of them."""
    delta: float = Field(0.16, ge=0, le=0.5)
    """FairDrop keeps inter-group edges with probability ½ + delta, and others with ½ − delta."""

    @property
    def likely_steps(self) -> int:
        return self.epochs

    def get_shared_values(self) -> dict[str, Scalar]:
        """Return the values that determine shapes and step counts, which a pack must share."""
        return self.model_dump(exclude=_PER_RUN_PARAMETERS)

    def get_unused_parameters(self) -> dict[str, str]:
        required = {"delta": "fairdrop", "edge_dropout": "dropedge"}
        return {name: f"edges={edges}" for name, edges in required.items() if edges != self.edges}


class ConvolutionParams(TrainingParams):
    hidden: int = Field(200, ge=1)
    """Every layer has this many output channels."""
    layers: int = Field(2, ge=1)
    """The decoder has this many message-passing layers."""
    activation: Literal["none", "relu"] = "none"
    """This activation is applied between layers. The FairTAG authors' decoder has none."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """This fraction of the units is dropped after every layer, including the last."""
    edge_dropout: float = Field(0.5, ge=0, le=1)
    """DropEdge removes an edge from an epoch's message passing with this probability."""


def _check_head_count(hidden_size: int, head_count: int) -> None:
    if hidden_size % head_count:
        raise ValueError(
            f"decoder.hidden ({hidden_size}) must be a multiple of decoder.heads ({head_count})"
        )


class GatParams(ConvolutionParams):
    heads: int = Field(4, ge=1)
    """Each layer has this many attention heads. It must divide `decoder.hidden`."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        _check_head_count(self.hidden, self.heads)
        return self


class GfameParams(ConvolutionParams):
    edges: EdgeSampling = "fairdrop"
    """An epoch trains on `all` edges or on a sample. Evaluation always uses all of them."""
    hidden: int = Field(128, ge=1)
    """Every layer has this many output channels."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """This fraction of the units is dropped after the last layer."""
    graph_norm: bool = True
    """If true, GraphNorm standardizes each layer's input over the nodes."""
    experts: int = Field(3, ge=1)
    """Each layer has this many linear experts."""
    top: int = Field(2, ge=1)
    """Each node uses this many experts. With 1, the gate receives no gradient."""
    embedding_diversity: float = Field(2.0, ge=0)
    """This weights the contrastive loss, which makes nodes two steps apart similar."""
    contrast_nodes: int = Field(256, ge=1)
    """Each epoch samples this many nodes as the negatives of the contrastive loss."""
    layer_diversity: float = Field(1.0, ge=0)
    """This weights the loss on the similarity of successive layers' outputs."""
    expert_diversity: float = Field(1.0, ge=0)
    """This weights the loss on the similarity of each layer's two closest experts."""

    def get_shared_values(self) -> dict[str, Scalar]:
        """Also return `has_embedding_loss`, since a weight of 0 skips that loss and its draws."""
        return super().get_shared_values() | {"has_embedding_loss": self.embedding_diversity > 0}

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.top > self.experts:
            raise ValueError(
                f"decoder.top ({self.top}) must be at most decoder.experts ({self.experts})"
            )
        return self


class FairgtParams(TrainingParams):
    weight_decay: float = Field(1e-5, ge=0)
    """Adam applies this L2 penalty to the weights."""
    hidden: int = Field(64, ge=1)
    """The tokens and the output have this many channels."""
    layers: int = Field(1, ge=1)
    """The decoder has this many transformer layers."""
    heads: int = Field(2, ge=1)
    """Each layer has this many attention heads. It must divide `decoder.hidden`."""
    dropout: float = Field(0.3, ge=0, lt=1)
    """This dropout rate applies to the attention weights and to both residual branches."""
    eigenvectors: int = Field(2, ge=0)
    """This many leading eigenvectors of the training graph are appended to the embeddings."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        _check_head_count(self.hidden, self.heads)
        if self.edges == "dropedge":
            raise ValueError(
                "decoder.edges: dropedge only removes messages, and fairgt has no message "
                "passing. Use all or fairdrop"
            )
        return self
