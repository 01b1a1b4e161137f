"""Dropout that is seeded by torch's global generator, with faster masks on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_fair.nn.backend import quantize_dropout_rate


def draw_dropout_mask(inputs: Tensor, rate: float) -> Tensor:
    """Return a mask like `inputs`: 0 with probability `rate`, otherwise 1 / (1 − `rate`)."""
    if not inputs.is_cpu:
        return functional.dropout(torch.ones_like(inputs), rate)
    # Drawing 16 raw bits per element is much faster than torch's Bernoulli sampling.
    threshold, scale = quantize_dropout_rate(rate)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(inputs.numel() // 4 + 1)
    is_kept = bits.view(np.uint16)[: inputs.numel()] >= threshold
    mask = torch.from_numpy(is_kept.view(np.uint8)).view(inputs.shape).to(inputs.dtype)
    return mask.mul_(scale)


def apply_dropout(inputs: Tensor, rate: float) -> Tensor:
    if rate and inputs.is_cpu:
        return inputs * draw_dropout_mask(inputs, rate)
    return functional.dropout(inputs, rate)


class FastDropout(nn.Dropout):
    @property
    def active_rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_dropout(inputs, self.active_rate)


def replace_dropout(model: nn.Module) -> None:
    """Convert each `nn.Dropout` of `model` to `FastDropout`, in place."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = FastDropout
