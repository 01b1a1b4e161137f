"""Records the initial weights and dropout masks of a surrogate, for replay in a reference."""

from collections import deque
from contextlib import contextmanager
from unittest import mock

import torch

from ray_fair.nn.dropout import Dropout
from ray_fair.node.attacks import surrogate
from ray_fair.node.attacks.gfair.row_blocks import DropoutProduct
from tests.training_checks import disable_capture


class RecordedDraws:
    def __init__(self):
        self.weights, self.masks = deque(), deque()

    def initialize_weights(self, parameters):
        for parameter, values in zip(parameters, self.weights.popleft(), strict=True):
            parameter.data.copy_(values.view(parameter.shape))

    def apply_dropout(self, x, is_drawn):
        """Multiply `x` by the next recorded masks, of all entries or where `is_drawn` is true."""
        is_drawn, values = is_drawn.expand_as(x), self.masks.popleft()
        if len(values) == x.numel():
            return x * values.view(x.shape)
        while len(values) < is_drawn.sum():
            values = torch.cat([values, self.masks.popleft()])
        assert len(values) == is_drawn.sum()
        return x * torch.zeros_like(x).masked_scatter(is_drawn, values)


@contextmanager
def record_draws():
    draws, stack_modules, draw_mask = RecordedDraws(), surrogate.stack_modules, Dropout.draw_mask
    draw_bits = DropoutProduct.draw_bits

    def record_weights(*arguments):
        model = stack_modules(*arguments)
        draws.weights.append([parameter.detach().clone() for parameter in model.parameters()])
        return model

    def record_mask(*arguments):
        mask = draw_mask(*arguments)
        draws.masks.append(mask.flatten().clone())
        return mask

    def record_bits(layer, bit_counts):
        for bits in draw_bits(layer, bit_counts):
            draws.masks.append(layer.generators.backend.to_tensor(2 * bits))
            yield bits

    with (
        mock.patch.object(DropoutProduct, "draw_bits", record_bits),
        mock.patch.object(surrogate, "stack_modules", record_weights),
        mock.patch.object(Dropout, "draw_mask", record_mask),
        disable_capture(),
    ):
        yield draws
