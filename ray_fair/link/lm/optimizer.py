"""AdamW with FairTAG's settings, on one flat vector so that a step needs one all-reduce."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LinearLR

from ray_fair.core.stages import Arrays

_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0
_STATE_NAMES = ("step", "exp_avg", "exp_avg_sq")


class FlatAdamW:
    """Clips the gradient norm, and decays the learning rate from `lr` to 0 in `step_count` steps.

    The values and gradients of `parameters` become views of `weights` and `gradient`.
    """

    def __init__(self, parameters: list[nn.Parameter], lr: float, step_count: int) -> None:
        # Vectors, which are biases and normalization scales, have no weight decay.
        matrices = [weight for weight in parameters if weight.dim() > 1]
        self._parameters = matrices + [weight for weight in parameters if weight.dim() <= 1]
        self.weights = torch.cat([weight.detach().flatten() for weight in self._parameters])
        self.gradient = torch.zeros_like(self.weights)
        element_counts = [weight.numel() for weight in self._parameters]
        for weight, values, gradient in zip(
            self._parameters,
            self.weights.split(element_counts),
            self.gradient.split(element_counts),
            strict=True,
        ):
            weight.data, weight.grad = values.view_as(weight), gradient.view_as(weight)

        matrix_element_count, groups = sum(element_counts[: len(matrices)]), []
        for group_slice, decay in [
            (slice(matrix_element_count), _WEIGHT_DECAY),
            (slice(matrix_element_count, None), 0.0),
        ]:
            values = self.weights[group_slice]
            values.grad = self.gradient[group_slice]
            groups.append({"params": [values], "weight_decay": decay})
        self._adam = torch.optim.AdamW(groups, lr=lr, fused=True)
        self._scheduler = LinearLR(self._adam, 1.0, end_factor=0.0, total_iters=step_count)

    def step(self) -> None:
        """Update the weights from `gradient`, then zero `gradient`."""
        clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        self._adam.step()
        self._scheduler.step()
        self.gradient.zero_()

    def to_arrays(self) -> dict[str, np.ndarray]:
        tensors = {"weights": self.weights}
        for index, state in self._adam.state_dict()["state"].items():
            tensors |= {f"{name}.{index}": state[name] for name in _STATE_NAMES}
        return {name: values.to("cpu", copy=True).numpy() for name, values in tensors.items()}

    def load_arrays(self, arrays: Arrays, completed_step_count: int) -> None:
        """Restore the result of `to_arrays` in an optimizer that has taken no step."""
        self.weights.copy_(torch.tensor(arrays["weights"]))
        state = {
            index: {name: torch.tensor(arrays[f"{name}.{index}"]) for name in _STATE_NAMES}
            for index in range(len(self._adam.param_groups))
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})
        # The scheduler warns when it steps before its optimizer does.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for _ in range(completed_step_count):
                self._scheduler.step()
