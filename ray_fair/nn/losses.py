"""Losses that return one value per run, with shape (runs,)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap
from ray_fair.nn.matmul import matmul


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return each run's weighted sum of cross-entropies, with shape (runs,).

    Args:
        logits: Shape (runs, nodes, classes).
        labels: Class indices with shape (runs, nodes).
        weights: Shape (runs, nodes), 0 for padding. `NodeSet.mean_weights` gives the mean.
    """
    # With the node dimension last, the softmax kernel is vectorized along it.
    log_likelihoods = logits.mT.log_softmax(1).gather(1, labels[:, None])[:, 0]
    return -(log_likelihoods * weights).sum(1)


def binary_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return each run's weighted sum of binary cross-entropies, with shape (runs,).

    Args:
        logits: Shape (runs, nodes).
        targets: Values from 0 to 1 with shape (runs, nodes).
        weights: Shape (runs, nodes), 0 for padding.
    """
    losses = functional.binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype), weights, reduction="none"
    )
    return losses.sum(1)


def binary_cross_entropy_gradient_only(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return zeros that have the gradient of `binary_cross_entropy`, averaged over samples.

    The loss value is not computed, because that takes longer than computing its gradient.

    Args:
        logits: Shape (runs, nodes, samples).
        targets: Values from 0 to 1 with shape (runs, nodes).
        weights: Shape (runs, nodes), 0 for padding.
    """

    def compute_derivative(probabilities: Tensor) -> Tensor:
        return probabilities.sub_(targets.to(probabilities.dtype)[..., None])

    return _GradientOnly.apply(logits, weights, compute_derivative)


def confusion_loss_gradient_only(logits: Tensor, weights: Tensor) -> Tensor:
    """Return zeros that have the gradient of (sigmoid(logits) − ½)².

    The shapes and the reduction are those of `binary_cross_entropy_gradient_only`.
    """

    def compute_derivative(probabilities: Tensor) -> Tensor:
        variances = torch.addcmul(probabilities, probabilities, probabilities, value=-1)
        return probabilities.sub_(0.5).mul_(variances)

    return _GradientOnly.apply(logits, 2 * weights, compute_derivative)


def linear_squared_error(hidden: Tensor, linear: LinearMap, targets: ConstantFeatures) -> Tensor:
    """Return each run's mean squared error of `linear(hidden)` from `targets`, up to a constant.

    For wide targets the square is expanded algebraically, so `linear(hidden)` is not materialized.

    Args:
        hidden: Shape (runs, nodes, width).
        linear: A map from `width` to the channels of `targets`. `linear.bias` must be set.
        targets: Shape (runs, nodes, channels).
    """
    weights = targets.nodes.mean_weights[..., None] / targets.channel_count
    # The direct form takes three products as wide as the targets; the expanded form takes two,
    # and three as wide as `hidden`.
    if targets.channel_count <= 3 * hidden.shape[-1]:
        errors = linear(hidden) - targets.dense
        return ((errors * errors).sum(-1, keepdim=True) * weights).sum((1, 2))
    assert linear.bias is not None
    matrix = torch.cat([linear.weight, linear.bias[:, None]], 1)
    inputs = functional.pad(hidden, (0, 1), value=1.0)
    differences = matmul(inputs, matrix @ matrix.mT) - targets.project(2 * matrix.mT)
    return ((differences * inputs).sum(-1, keepdim=True) * weights).sum((1, 2))


def scale_gradient(values: Tensor, factors: Tensor) -> Tensor:
    """Return `values` of shape (runs, ...), with run `r`'s gradient multiplied by `factors[r]`."""
    constant = values.detach()
    return torch.addcmul(constant, values - constant, factors.view(-1, *[1] * (values.ndim - 1)))


class _GradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        logits: Tensor,
        weights: Tensor,
        compute_derivative: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`compute_derivative` maps sigmoid(logits), which it may overwrite, to the derivative."""
        context.save_for_backward(logits, weights)
        context.compute_derivative = compute_derivative
        return logits.new_zeros(len(logits))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, weights = context.saved_tensors
        factors = weights * (gradient[:, None] / logits.shape[-1])
        return context.compute_derivative(logits.sigmoid()).mul_(factors[..., None]), None, None
