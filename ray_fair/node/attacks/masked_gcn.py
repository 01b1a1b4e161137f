"""NIFA's uncertainty model: a two-layer GCN without biases, under fixed masks on its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.perceptron import Perceptron

# Matrix products are fastest when the column count is a multiple of a float32 cache line.
_WIDTH_MULTIPLE = 16


class _SampleGroup(NamedTuple):
    """Several mask samples merged into one network, whose hidden units are (sample, unit) pairs.

    A pair whose outgoing weights are all masked is omitted, except as padding.
    """

    units: Tensor
    """The unit of each pair, with shape (runs, pairs)."""
    input_mask: Tensor
    """Shape (runs, features, pairs)."""
    output_mask: Tensor
    """Shape (runs, pairs, samples, classes). Entries outside a pair's own sample are 0."""


class MaskedGCN(BatchedModule):
    """A GCN evaluated under `samples` masks, which keep each weight with probability `keep`."""

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, samples: int, keep: float
    ) -> None:
        super().__init__()
        self.conv1 = GCNConv(in_channels, hidden, bias=False)
        self.conv2 = GCNConv(hidden, out_channels, bias=False)
        for weight in self.parameters():
            torch.nn.init.xavier_uniform_(weight, gain=2**0.5)
        self.perceptron = Perceptron()
        self.sample_count, self.keep_probability = samples, keep
        self._groups: dict[int, list[_SampleGroup]] = {}

    def draw_masks(self) -> None:
        """Set each layer's boolean masks, of shape (runs, samples, inputs, outputs).

        Call `draw_masks` once, after `stack_modules`.
        """
        shapes = [(self.sample_count, *weight.shape[1:]) for weight in self.parameters()]
        self.masks = [
            self.generators.draw_uniform(*shape) < self.keep_probability for shape in shapes
        ]

    def prepare_training(self, x: ConstantFeatures, blocks: Sequence[Block]) -> None:
        """Partition the training input `x`. Call this before constructing the `Trainer`."""
        x = blocks[0].aggregate(x)
        self.perceptron.track_signs(x, self._get_groups(x)[0].units.shape[1])

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        """Return logits of shape (runs, nodes, samples, classes), relative to that of class 0."""
        x = blocks[0].aggregate(x)
        messages = torch.cat([self._apply_group(x, group) for group in self._get_groups(x)], -1)
        return pad(blocks[1].aggregate(messages).unflatten(-1, (self.sample_count, -1)), (1, 0))

    def compute_penalty(self) -> Tensor:
        """Return the L2 regularization term, with shape (runs,)."""
        mean_squares = (weight.square().mean((1, 2)) for weight in self.parameters())
        return torch.add(*mean_squares) * ((1 - self.keep_probability) / self.sample_count)

    def _apply_group(self, x: ConstantFeatures, group: _SampleGroup) -> Tensor:
        input_weight = self.conv1.weight.gather(2, group.units[:, None].expand_as(group.input_mask))
        rows = group.units[..., None].expand(-1, -1, group.output_mask.shape[-1])
        output_weight = self.conv2.weight.gather(1, rows)[:, :, None] * group.output_mask
        differences = (output_weight[..., 1:] - output_weight[..., :1]).flatten(2)
        return self.perceptron(x, LinearMap(input_weight * group.input_mask), differences)

    def _get_groups(self, x: ConstantFeatures) -> list[_SampleGroup]:
        # On a CPU, a sparse product is fastest while its dense operand fits in the cache, and
        # inference on all nodes takes less memory with one sample at a time.
        is_serial = self.conv1.weight.is_cpu and (x.is_factored or not self.training)
        group_size = 1 if is_serial else self.sample_count
        if group_size not in self._groups:
            pairs = zip(*(masks.split(group_size, 1) for masks in self.masks), strict=True)
            self._groups[group_size] = [
                _create_group(input_masks, output_masks, self.conv1.weight.dtype)
                for input_masks, output_masks in pairs
            ]
        return self._groups[group_size]


def _create_group(input_masks: Tensor, output_masks: Tensor, dtype: torch.dtype) -> _SampleGroup:
    run_count, sample_count, hidden, _ = output_masks.shape
    is_used = output_masks.any(-1).flatten(1)
    width = max(1, int(is_used.sum(1).max()))
    width += -width % _WIDTH_MULTIPLE
    pairs = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :width]
    runs = torch.arange(run_count, device=pairs.device)[:, None]
    samples, units = pairs // hidden, pairs % hidden
    input_mask = input_masks[runs, samples, :, units].mT.contiguous()
    output_mask = (
        one_hot(samples, sample_count)[..., None] * output_masks[runs, samples, units, None]
    )
    return _SampleGroup(units, input_mask.to(dtype), output_mask.to(dtype))
