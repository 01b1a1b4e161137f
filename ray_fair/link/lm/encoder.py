"""Computes mean-pooled embeddings of a dataset's texts with a language model."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ray_fair.core.stages import Arrays
from ray_fair.link.lm.batching import TokenLayout, create_layout, split_by_tokens
from ray_fair.link.lm.distributed import all_reduce_sum, shard_by_rank
from ray_fair.link.lm.dropout import replace_dropout
from ray_fair.link.lm.internals import add_lora_update, get_base_layer
from ray_fair.link.lm.loading import get_layers
from ray_fair.link.lm.precision import get_float32_fallback_reason
from ray_fair.link.lm.resolution import LanguageModelSource
from ray_fair.link.lm.unpadded import STACKS
from ray_fair.training.memory import raise_malloc_thresholds

_MAX_CACHED_PROJECTION_BYTES = 1 << 30

logger = logging.getLogger("ray_fair")


class TextEncoder:
    """Maps node indices to embeddings of shape (nodes, `hidden_size`).

    Args:
        model: The language model, which is modified in place and moved to `device`.
        source: The source of `model`.
        tokens: The result of `tokenize_texts`, optionally with `states`: the output of the lowest
            `depth` layers for every token. Those layers must then be frozen, and are never run.
        device: The device to compute on.
        precision: `bfloat16` enables autocast if both `source` and `device` support it.
        checkpointing: Whether the backward pass recomputes each layer's activations.
    """

    def __init__(
        self,
        model: Any,
        source: LanguageModelSource,
        tokens: Arrays,
        device: torch.device,
        *,
        precision: str = "float32",
        checkpointing: bool = False,
    ) -> None:
        raise_malloc_thresholds()
        replace_dropout(model)
        self.model, self.device, self.hidden_size = model.to(device), device, source.hidden_size
        self._stack = STACKS[source.family](model) if source.family else None
        uses_bfloat16 = precision == "bfloat16"
        if uses_bfloat16 and (reason := get_float32_fallback_reason(source, device)):
            logger.info(f"{source.name} computes in float32, because {reason}.")
            uses_bfloat16 = False
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, uses_bfloat16)
        self._uses_checkpointing = checkpointing
        if checkpointing and not self._stack:
            for layer in get_layers(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

        self._ids = torch.tensor(tokens["ids"], dtype=torch.long, device=device)
        self.lengths = tokens["lengths"]
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._frozen_layer_count = int(tokens.get("depth", 0))
        self.frozen_states = (
            torch.as_tensor(tokens["states"]).to(device) if "states" in tokens else None
        )

        # A CPU is fastest when a pass fits in its cache, and a GPU with few, large calls.
        # `max_padding` is where padding costs as much as the calls for one more bucket.
        is_cpu = device.type == "cpu"
        self.tokens_per_pass = max(1024, (1 << 18) // self.hidden_size) if is_cpu else 16384
        self.max_padding = (1 << 19) // self.hidden_size**2 if is_cpu else 128
        self.cached_projections = [] if uses_bfloat16 else self._project_frozen_states()

    def __call__(self, nodes: np.ndarray) -> Tensor:
        """Return the embeddings of `nodes` from one pass, with gradients and dropout if enabled."""
        layout = self._create_layout(nodes)
        with self.autocast():
            if self._stack:
                states = self._run_layers(layout, len(self._stack.layers))
                states = self._stack.normalize_output(states)
            else:
                states = self._run_padded_model(layout)
        return layout.pool_tokens(states)

    @torch.no_grad()
    def embed_nodes(self, nodes: np.ndarray) -> Tensor:
        """Return the embeddings of any number of `nodes`. The workers share the passes."""
        embeddings = torch.zeros(len(nodes), self.hidden_size, device=self.device)
        for _, indices in shard_by_rank(list(self._split_into_passes(nodes))):
            embeddings[indices] = self(nodes[indices])
        return all_reduce_sum(embeddings)

    @torch.no_grad()
    def compute_token_states(self, layer_count: int) -> np.ndarray:
        """Return the output of the lowest `layer_count` layers, with shape (tokens, channels)."""
        states = _allocate_matrix(len(self._ids), self.hidden_size)
        for nodes in self._split_into_passes(np.arange(len(self.lengths))):
            layout = self._create_layout(nodes)
            with self.autocast():
                outputs = self._run_layers(layout, layer_count)
            states[layout.token_indices.cpu()] = outputs.float().cpu()
        states[-1] = 0
        return states.numpy()

    def _split_into_passes(self, nodes: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indices into `nodes` for each pass, the longest texts first."""
        order = np.argsort(-self.lengths[nodes], kind="stable")
        if len(order):
            yield from split_by_tokens(order, self.lengths[nodes[order]], self.tokens_per_pass)

    def _create_layout(self, nodes: np.ndarray) -> TokenLayout:
        starts, lengths = self._starts[nodes], self.lengths[nodes]
        return create_layout(starts, lengths, len(self._ids) - 1, self.max_padding, self.device)

    def _run_layers(self, layout: TokenLayout, layer_count: int) -> Tensor:
        assert self._stack
        if self.frozen_states is None:
            states = self._stack.embed_tokens(self._ids[layout.token_indices], layout)
        else:
            states = self.frozen_states.index_select(0, layout.token_indices)
        for index in range(self._frozen_layer_count, layer_count):
            if self._uses_checkpointing and torch.is_grad_enabled():
                states = checkpoint(self._run_layer, index, states, layout, use_reentrant=False)
            else:
                states = self._run_layer(index, states, layout)
        return states

    def _run_layer(self, index: int, states: Tensor, layout: TokenLayout) -> Tensor:
        assert self._stack
        inputs = self._stack.normalize_input(index, states)
        projections = self._stack.layers[index].projections
        if index == self._frozen_layer_count and self.cached_projections:
            projected = [
                add_lora_update(projection, inputs, cached.index_select(0, layout.token_indices))
                for projection, cached in zip(projections, self.cached_projections, strict=True)
            ]
        else:
            projected = [projection(inputs) for projection in projections]
        return self._stack.complete_layer(index, states, projected, layout)

    def _run_padded_model(self, layout: TokenLayout) -> Tensor:
        outputs, bucket_ids = [], layout.split_buckets(self._ids[layout.token_indices])
        for ids, bucket in zip(bucket_ids, layout.buckets, strict=True):
            mask = torch.ones_like(ids) if bucket.attention_mask is None else bucket.attention_mask
            outputs.append(self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state)
        return layout.join_buckets(outputs)

    @torch.no_grad()
    def _project_frozen_states(self) -> list[Tensor]:
        """Under LoRA, return the first tuned layer's queries, keys and values without adapters."""
        states, index = self.frozen_states, self._frozen_layer_count
        if states is None or 3 * states.nbytes > _MAX_CACHED_PROJECTION_BYTES:
            return []
        assert self._stack
        layers = [get_base_layer(module) for module in self._stack.layers[index].projections]
        if any(layer.weight.requires_grad for layer in layers):
            return []
        outputs = [
            _allocate_matrix(len(states), layer.out_features).to(self.device) for layer in layers
        ]
        for start in range(0, len(states), self.tokens_per_pass):
            rows = slice(start, start + self.tokens_per_pass)
            inputs = self._stack.normalize_input(index, states[rows])
            for output, layer in zip(outputs, layers, strict=True):
                output[rows] = layer(inputs)
        return outputs


def _allocate_matrix(row_count: int, column_count: int) -> Tensor:
    """Return uninitialized float32 values. NumPy uses huge pages, so the first write is faster."""
    return torch.from_numpy(np.empty((row_count, column_count), dtype=np.float32))
