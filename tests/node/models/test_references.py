"""A batch of one run equals its plain PyG reference, in float64."""

import pytest
import torch

from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.training import NodeRun, create_model
from tests.node.factories import each_layout
from tests.node.models.helpers import (
    TWO_STEPS_PER_PHASE,
    each_model,
    lower_row_thresholds,
    make_params,
    make_task,
)
from tests.node.models.replay import assert_equals_reference, match_parameters
from tests.oracles.victims import REFERENCES

# Dropout rates are multiples of 2**-16, so that ray_fair's rounding of the rate is exact.
VARIANTS = {
    "no_dropout": {"dropout": 0.0, **TWO_STEPS_PER_PHASE},
    "regularized": {"dropout": 0.25, "weight_decay": 0.01, "selection": "last", "eps": 0.05},
    "narrow": {"layers": 2, "hidden": 3, "dropout": 0.5, "masks": 1, "d_epochs": 0},
    "deep": {"layers": 5, "dropout": 0.0, "teleport": 0.6, "density": 2.0, "m_epochs": 0},
    "deep_with_dropout": {"layers": 4, "dropout": 0.5, "beta": 0.3, "eta": 0.5, "g_epochs": 0},
}


@each_model
@each_layout
@pytest.mark.parametrize("variant", VARIANTS)
def test_model_equals_reference(name, layout, variant):
    is_multiclass = variant.startswith("deep") and not VICTIMS[name].needs_two_classes
    task = make_task(layout, class_count=3 if is_multiclass else 2)
    assert_equals_reference(name, NodeRun(task, make_params(name, **VARIANTS[variant]), 1))


@pytest.mark.parametrize(("layout", "class_count"), [("dense", 3), ("sparse", 2)])
@pytest.mark.parametrize("name", [name for name in VICTIMS if not VICTIMS[name].needs_two_classes])
def test_one_layer_equals_reference_over_two_polls(name, class_count, layout, monkeypatch):
    monkeypatch.setattr("ray_fair.training.trainer._MAX_POLL_INTERVAL", 4)
    params = make_params(name, layers=1, epochs=7, dropout=0.0)
    assert_equals_reference(name, NodeRun(make_task(layout, class_count=class_count), params, 1))


@each_model
def test_model_equals_reference_under_paper_protocol(name):
    params = make_params(name, dropout=0.0)
    assert_equals_reference(name, NodeRun(make_task("sparse"), params, 2), "paper")


@each_model
def test_model_equals_reference_on_a_large_graph(name):
    """Node sets are padded above 2,048 rows."""
    params = make_params(name, epochs=2, dropout=0.25, hidden=6)
    assert_equals_reference(name, NodeRun(make_task("sparse", node_count=2100), params, 1))


@each_model
def test_model_equals_reference_with_all_node_sets_padded(name, monkeypatch):
    lower_row_thresholds(monkeypatch)
    params = make_params(name, epochs=2, dropout=0.0)
    assert_equals_reference(name, NodeRun(make_task("dense"), params, 1))


@each_layout
def test_fairgnn_without_adversary_equals_reference(layout):
    params = make_params("fairgnn", beta=0.0, dropout=0.25, **TWO_STEPS_PER_PHASE)
    assert_equals_reference("fairgnn", NodeRun(make_task(layout), params, 1))


@each_model
@pytest.mark.parametrize("layer_count", [2, 3])
def test_initial_weights_have_the_documented_distribution(name, layer_count):
    run = NodeRun(make_task("sparse"), make_params(name, layers=layer_count, hidden=400), 1)
    model = create_model(VICTIMS[name].load_entry(), run)
    torch.manual_seed(0)
    reference = REFERENCES[name](run.task, run.params, "strict", 1)
    for expected, parameter_name, convert in match_parameters(reference, model):
        actual = convert(model.get_parameter(parameter_name)).double()
        if expected.numel() < 100:
            assert bool(actual.any()) == bool(expected.any()), parameter_name
            continue
        # The 4-norm's ratio to the 2-norm separates a uniform from a normal distribution.
        for order in (2, 4):
            norms = [values.flatten().norm(order).item() for values in (actual, expected)]
            tolerance = 4 / expected.numel() ** 0.5
            assert norms[0] == pytest.approx(norms[1], rel=tolerance), parameter_name
