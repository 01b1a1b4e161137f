"""Layers and losses for batched models. Tensors have shape (runs, nodes, channels)."""

from ray_fair.nn.attention import GATConv
from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv, SAGEConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, get_layer_shapes
from ray_fair.nn.losses import binary_cross_entropy, cross_entropy

__all__ = [
    "Block",
    "ConstantFeatures",
    "Dropout",
    "GATConv",
    "GCNConv",
    "Linear",
    "SAGEConv",
    "binary_cross_entropy",
    "cross_entropy",
    "get_layer_shapes",
]
