"""The only code that depends on the module structure inside Transformers and PEFT.

`tests/link/lm/test_internals.py` fails when that structure changes.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ray_fair.link.lm.dropout import FastDropout


class ResidualModules(NamedTuple):
    """Compute `norm(residual + dropout(dense(x)))`."""

    dense: nn.Module
    dropout: FastDropout
    norm: nn.Module


class BertLayerModules(NamedTuple):
    projections: tuple[nn.Module, ...]
    """The query, key and value projections."""
    attention_dropout: FastDropout
    attention_output: ResidualModules
    intermediate: nn.Module
    output: ResidualModules


class BertModules(NamedTuple):
    embeddings: nn.Module
    layers: list[BertLayerModules]


class T5LayerModules(NamedTuple):
    attention_norm: nn.Module
    projections: tuple[nn.Module, ...]
    """The query, key and value projections."""
    attention_output: nn.Module
    dropout: FastDropout
    feed_forward: nn.Module


class T5Modules(NamedTuple):
    embeddings: nn.Module
    layers: list[T5LayerModules]
    final_norm: nn.Module
    dropout: FastDropout
    compute_position_bias: Any
    """Maps the query and key lengths to a bias of shape (1, heads, queries, keys)."""


def get_bert_modules(model: Any) -> BertModules:
    """Return the modules of a BERT, RoBERTa or XLM-RoBERTa `model`."""
    layers = []
    for layer in model.encoder.layer:
        attention = layer.attention.self
        attention_output, output = (
            ResidualModules(block.dense, block.dropout, block.LayerNorm)
            for block in (layer.attention.output, layer.output)
        )
        projections = (attention.query, attention.key, attention.value)
        layers.append(
            BertLayerModules(
                projections, attention.dropout, attention_output, layer.intermediate, output
            )
        )
    return BertModules(model.embeddings, layers)


def get_t5_modules(model: Any) -> T5Modules:
    """Return the modules of a T5 encoder `model`."""
    encoder, layers = model.encoder, []
    for layer in encoder.block:
        block, feed_forward = layer.layer
        attention = block.SelfAttention
        projections = (attention.q, attention.k, attention.v)
        layers.append(
            T5LayerModules(block.layer_norm, projections, attention.o, block.dropout, feed_forward)
        )
    # Only the first layer holds the position bias, and every layer applies it.
    compute_bias = encoder.block[0].layer[0].SelfAttention.compute_bias
    return T5Modules(
        encoder.embed_tokens, layers, encoder.final_layer_norm, encoder.dropout, compute_bias
    )


def get_base_layer(projection: Any) -> nn.Linear:
    """Return the linear layer that `projection` adapts, or `projection` if it has no adapter."""
    return getattr(projection, "base_layer", projection)


def add_lora_update(projection: Any, inputs: Tensor, base_outputs: Tensor) -> Tensor:
    """Add the output of the LoRA adapters of `projection` to `base_outputs`, in place."""
    for name in getattr(projection, "active_adapters", ()):
        low_rank = projection.lora_A[name](projection.lora_dropout[name](inputs))
        base_outputs.add_(projection.lora_B[name](low_rank), alpha=projection.scaling[name])
    return base_outputs
