"""On CUDA, a captured batch equals eager runs, and an eager run equals its reference."""

from dataclasses import replace

import pytest

from ray_fair.nn.backend import Backend
from ray_fair.node.training import NodeRun
from tests.harness import needs_cuda
from tests.node.factories import FLOAT64_BACKEND
from tests.node.models.batches import (
    assert_fits_equal_single_runs,
    assert_resume_equals_uninterrupted,
    each_capture_case,
    make_mixed_runs,
)
from tests.node.models.helpers import (
    TWO_STEPS_PER_PHASE,
    assert_equal_fits,
    each_model,
    make_params,
    make_task,
    train_runs,
)
from tests.node.models.replay import assert_equals_reference
from tests.training_checks import assert_captured, disable_capture

pytestmark = needs_cuda

FLOAT64_CUDA_BACKEND = replace(FLOAT64_BACKEND, device="cuda")
# Atomic additions change the order of sums from call to call, and Adam amplifies the rounding.
TOLERANCES = {"rtol": 1e-6, "atol": 1e-8}


@each_model
@pytest.mark.parametrize(
    ("layout", "node_count", "dropout"), [("dense", 2500, 0.0), ("sparse", 160, 0.25)]
)
def test_model_equals_reference(name, layout, node_count, dropout):
    """On 2,500 nodes, node sets are padded and weight gradients are summed in chunks."""
    params = make_params(name, dropout=dropout, weight_decay=0.01, **TWO_STEPS_PER_PHASE)
    run = NodeRun(make_task(layout, FLOAT64_CUDA_BACKEND, node_count=node_count), params, 1)
    assert_equals_reference(name, run, **TOLERANCES)


@each_model
@each_capture_case
def test_captured_batch_equals_eager_single_runs(name, layout, make_runs, values):
    runs = make_runs(name, layout, FLOAT64_CUDA_BACKEND, epochs=4, **TWO_STEPS_PER_PHASE, **values)
    with assert_captured():
        fits = train_runs(name, runs)
    assert_fits_equal_single_runs(name, fits[1::2], runs[1::2], **TOLERANCES)


@each_model
def test_float32_is_captured_and_close_to_eager(name):
    runs = make_mixed_runs(name, "dense", Backend("cuda"), node_count=2500, epochs=3)[2:3] * 2
    with assert_captured():
        actual = train_runs(name, runs)
    with disable_capture():
        expected = train_runs(name, runs)
    assert_equal_fits(actual, expected, runs, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["gcn", "fairgnn", "fairvgnn"])
def test_resumed_training_equals_uninterrupted(name):
    runs = make_mixed_runs(
        name, "sparse", FLOAT64_CUDA_BACKEND, dropout=0.5, epochs=7, **TWO_STEPS_PER_PHASE
    )
    with assert_captured():
        assert_resume_equals_uninterrupted(name, runs[:3], **TOLERANCES)
