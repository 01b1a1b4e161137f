"""Dropout that uses a separate random generator for each run."""

import math
from collections.abc import Sequence
from functools import cache
from typing import overload

import torch
from torch import Tensor

from ray_fair.nn.backend import Backend, quantize_dropout_rate
from ray_fair.nn.features import ConstantFeatures, MaskedFeatures
from ray_fair.nn.linear import FeatureMatrix
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.nodes import NodeSet


class Dropout(BatchedModule):
    """Zeroes each entry with probability `rate`, quantized to 16 bits, and rescales the others."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @overload
    def forward(self, x: Tensor, nodes: NodeSet | None = None) -> Tensor: ...
    @overload
    def forward(self, x: ConstantFeatures, nodes: NodeSet | None = None) -> FeatureMatrix: ...
    def forward(self, x: Tensor | ConstantFeatures, nodes: NodeSet | None = None) -> FeatureMatrix:
        """Return `x` with dropout applied in training mode, and unchanged in evaluation mode.

        Args:
            x: Shape (runs, nodes, ...).
            nodes: The nodes of a tensor's rows. No random numbers are drawn for their padding, so
                a run's mask does not depend on the other runs. By default, there is no padding.
        """
        if not (self.training and self.rate):
            return x
        if isinstance(x, ConstantFeatures):
            entries, nodes = x.entries, x.nodes
            if not isinstance(entries, Tensor):
                return MaskedFeatures(entries, self._draw_flat_mask(entries.nonzero_counts))
            x = entries
        row_size = math.prod(x.shape[2:])
        row_counts = nodes.counts if nodes else [x.shape[1]] * len(x)
        mask = self.draw_mask(
            [row_count * row_size for row_count in row_counts], x.shape[1] * row_size
        )
        return x * mask.view(x.shape)

    def draw_mask(self, entry_counts: Sequence[int], length: int) -> Tensor:
        """Return a scaled dropout mask with shape (runs, length).

        Only the first `entry_counts[run]` entries of a row are random. The others are unspecified.
        """
        backend = self.generators.backend
        # The CPU generator is slow, so each entry uses only 16 random bits, or 1 if rate == 0.5.
        entries_per_word = 64 if self.rate == 0.5 else 4
        words = self.generators.draw_words(
            [math.ceil(entry_count / entries_per_word) for entry_count in entry_counts],
            math.ceil(length / entries_per_word),
        )
        if self.rate == 0.5:
            byte_values = words.view(torch.uint8).flatten().int()
            mask = _get_bit_table(backend).index_select(0, byte_values).view(len(entry_counts), -1)
        else:
            threshold, scale = quantize_dropout_rate(self.rate)
            mask = words.view(torch.int16).to(backend.dtype).ge_(threshold - 2**15).mul_(scale)
        return mask[:, :length]

    def _draw_flat_mask(self, entry_counts: Sequence[int]) -> Tensor:
        """Return the concatenated masks of all runs, with shape (sum(entry_counts),)."""
        length = max(entry_counts)
        mask = self.draw_mask(entry_counts, length).flatten()
        if min(entry_counts) == length:
            return mask
        segments = mask.split(
            [size for entry_count in entry_counts for size in (entry_count, length - entry_count)]
        )
        return torch.cat(segments[::2])


@cache
def _get_bit_table(backend: Backend) -> Tensor:
    """Return the (256, 8) lookup table from a byte to its eight mask values, each 0 or 2."""
    return backend.to_tensor([[2 * (byte >> bit & 1) for bit in range(8)] for byte in range(256)])
