"""Random tensors, and assertions on values and gradients."""

from dataclasses import replace

import pytest
import torch

from tests.harness import needs_cuda
from tests.node.factories import FLOAT64_BACKEND

each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(FLOAT64_BACKEND, id="cpu"),
        pytest.param(replace(FLOAT64_BACKEND, device="cuda"), id="cuda", marks=needs_cuda),
    ],
)


def draw_tensors(*shapes, seed=0, backend=FLOAT64_BACKEND):
    generator = torch.Generator().manual_seed(seed)
    tensors = (torch.randn(shape, generator=generator, dtype=backend.dtype) for shape in shapes)
    return [tensor.to(backend.device).requires_grad_() for tensor in tensors]


def assert_equal_gradients(actual, expected, inputs):
    output_gradient = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(
        expected
    )
    gradients = (
        torch.autograd.grad(
            output, inputs, output_gradient, retain_graph=True, materialize_grads=True
        )
        for output in (actual, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-9)


def assert_equal_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9)
    assert_equal_gradients(actual, expected, inputs)
