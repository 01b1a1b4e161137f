"""The catalog of decoders, which map frozen embeddings to a score for each node pair."""

from dataclasses import dataclass

from ray_fair.core.costs import CostModel
from ray_fair.core.registry import Method
from ray_fair.link.decoders import params


@dataclass(frozen=True, kw_only=True)
class DecoderMethod(Method):
    """A decoder method, whose `entry` names a `LinkDecoder` subclass.

    Without an entry, the link head of the encoder's last stage scores the pairs.
    """


DECODERS = {
    "gcn": DecoderMethod(
        summary="Applies graph convolutions, and scores a pair by the dot product of its nodes",
        params=params.ConvolutionParams,
        entry="ray_fair.link.decoders.gcn:GCN",
        version=2,
        cost_model=CostModel(0, 0.056, 1.4, 15, last_layer_is_hidden=True),
    ),
    "gat": DecoderMethod(
        summary="Applies graph attention, and scores a pair by the dot product of its nodes",
        params=params.GatParams,
        entry="ray_fair.link.decoders.gat:GAT",
        version=2,
        cost_model=CostModel(0.22, 0.088, 3.3, 22, last_layer_is_hidden=True),
    ),
    "fairgt": DecoderMethod(
        summary="FairGT applies a transformer to each node and to sums over its sensitive group",
        params=params.FairgtParams,
        entry="ray_fair.link.decoders.fairgt:FairGT",
        version=2,
        cost_model=CostModel(4.4, 0.047, 5.2, 520, last_layer_is_hidden=True),
        is_reconstruction=True,
    ),
    "gfame": DecoderMethod(
        summary="G-FAME++ applies mixture-of-experts convolutions to FairDrop's edges",
        params=params.GfameParams,
        entry="ray_fair.link.decoders.gfame:GFame",
        version=2,
        cost_model=CostModel(4.4, 0.21, 1.8, 110, last_layer_is_hidden=True),
        is_reconstruction=True,
    ),
    "head": DecoderMethod(
        summary="Scores pairs with the tuned language model's link head, without the graph",
        version=2,
    ),
}
