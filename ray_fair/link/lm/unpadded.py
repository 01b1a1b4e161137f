"""Runs the layers of BERT and T5 on unpadded tokens. States have shape (tokens, channels)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ray_fair.link.lm.batching import TokenLayout
from ray_fair.link.lm.dropout import apply_dropout, draw_dropout_mask
from ray_fair.link.lm.internals import ResidualModules, get_bert_modules, get_t5_modules


class BertStack:
    """The forward pass of BERT, split at each layer's query, key and value projections."""

    def __init__(self, model: Any) -> None:
        self._embeddings, self.layers = get_bert_modules(model)
        self._head_count = model.config.num_attention_heads

    def embed_tokens(self, ids: Tensor, layout: TokenLayout) -> Tensor:
        id_buckets = layout.split_buckets(ids)
        return layout.join_buckets(
            [self._embeddings(input_ids=bucket_ids) for bucket_ids in id_buckets]
        )

    def normalize_input(self, index: int, states: Tensor) -> Tensor:
        """Return the input of the projections of layer `index`."""
        return states

    def complete_layer(
        self, index: int, states: Tensor, projected: list[Tensor], layout: TokenLayout
    ) -> Tensor:
        """Return the output of layer `index`, from its input and its queries, keys and values."""
        layer, scale = self.layers[index], (states.shape[1] // self._head_count) ** -0.5
        dropout_rate = layer.attention_dropout.active_rate
        attended = compute_attention(projected, layout, self._head_count, scale, dropout_rate)
        states = _add_residual(layer.attention_output, attended, states)
        return _add_residual(layer.output, layer.intermediate(states), states)

    def normalize_output(self, states: Tensor) -> Tensor:
        return states


class T5Stack:
    """The forward pass of T5's encoder, with the methods of `BertStack`."""

    def __init__(self, model: Any) -> None:
        self._modules = get_t5_modules(model)
        self.layers, self._head_count = self._modules.layers, model.config.num_heads

    def embed_tokens(self, ids: Tensor, layout: TokenLayout) -> Tensor:
        return self._modules.dropout(self._modules.embeddings(ids))

    def normalize_input(self, index: int, states: Tensor) -> Tensor:
        return self.layers[index].attention_norm(states)

    def complete_layer(
        self, index: int, states: Tensor, projected: list[Tensor], layout: TokenLayout
    ) -> Tensor:
        layer, max_length = self.layers[index], layout.buckets[0].length
        bias = self._modules.compute_position_bias(max_length, max_length)
        dropout_rate = layer.dropout.active_rate
        attended = compute_attention(projected, layout, self._head_count, 1, dropout_rate, bias)
        return layer.feed_forward(states + layer.dropout(layer.attention_output(attended)))

    def normalize_output(self, states: Tensor) -> Tensor:
        return self._modules.dropout(self._modules.final_norm(states))


STACKS: dict[str, type[BertStack | T5Stack]] = {"bert": BertStack, "t5": T5Stack}
"""Keyed by the `family` of a model's source."""


def _add_residual(modules: ResidualModules, inputs: Tensor, residual: Tensor) -> Tensor:
    update = modules.dense(inputs)
    if dropout_rate := modules.dropout.active_rate:
        return modules.norm(
            torch.addcmul(residual, update, draw_dropout_mask(update, dropout_rate))
        )
    return modules.norm(residual + update)


def compute_attention(
    projected: list[Tensor],
    layout: TokenLayout,
    head_count: int,
    scale: float,
    dropout_rate: float,
    position_bias: Tensor | None = None,
) -> Tensor:
    """Return the self-attention within each text, with shape (tokens, channels).

    Args:
        projected: The queries, keys and values, each of shape (tokens, channels).
        layout: The texts that the tokens belong to.
        head_count: The number of attention heads.
        scale: The factor of the dot products.
        dropout_rate: The dropout rate of the attention weights.
        position_bias: Added to the scores, with shape (1, heads, max length, max length).
    """
    outputs = []
    for bucket, *projections in zip(
        layout.buckets, *map(layout.split_buckets, projected), strict=True
    ):
        query, key, value = (
            projection.unflatten(2, (head_count, -1)).transpose(1, 2) for projection in projections
        )
        length = bucket.length
        bias = None if position_bias is None else position_bias[..., :length, :length]
        if bucket.attention_mask is not None:
            padding_bias = torch.where(bucket.attention_mask[:, None, None], 0.0, -torch.inf)
            bias = padding_bias if bias is None else bias + padding_bias
        bias = None if bias is None else bias.to(query.dtype)
        if dropout_rate and query.is_cpu:
            # Torch's fused CPU kernel has no dropout, and its fallback draws masks slowly.
            scores = (query * scale) @ key.transpose(2, 3)
            weights = (scores if bias is None else scores + bias).softmax(-1)
            output = apply_dropout(weights, dropout_rate) @ value
        else:
            output = functional.scaled_dot_product_attention(
                query, key, value, bias, dropout_p=dropout_rate, scale=scale
            )
        outputs.append(output.transpose(1, 2).flatten(2))
    return layout.join_buckets(outputs)
