import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logit

from ray_fair.core.errors import RunError
from ray_fair.link.encoders import anpo, fsed
from ray_fair.link.splits import LabeledPairs
from tests.link.factories import (
    ENCODERS,
    FAIRTAG,
    ONE_PASS,
    SIMTEG,
    SMALL_DECODER,
    STRICT_FEW_STEPS,
    RecordingContext,
    get_encoder_output,
    get_encoder_stage,
    make_runner,
    recompute_stage,
)
from tests.oracles import text_lm

PAPER_FAIRTAG = FAIRTAG | ONE_PASS | {"protocol": "paper"}


def to_logits(*probabilities):
    return torch.tensor(logit(np.array(probabilities)))


def record_validations(runner, values):
    """Return the encoder stage's output, and its validation metrics by step."""
    stage, context = get_encoder_stage(runner, values), RecordingContext()
    output = recompute_stage(runner, stage, context)
    loss_steps = [step for step, step_metrics in context.logged if "loss" in step_metrics]
    assert loss_steps[-1] == output.metrics["steps"]
    return output, {
        step: step_metrics for step, step_metrics in context.logged if "val_auc" in step_metrics
    }


def test_fsed_selects_pairs_with_larger_errors_more_often():
    errors = np.array([0.1, 0.3, 0.5, 0.9])
    assert fsed.compute_keep_probabilities(errors, 0.2) == pytest.approx([0.2, 0.4, 0.6, 1])
    assert fsed.compute_keep_probabilities(np.full(3, 0.4), 0.2) == pytest.approx([0.2] * 3)
    labels = np.arange(8000) >= 4000
    oracle_logits = logit(np.abs(labels - np.tile(errors, 2000)))
    low_mask, medium_mask, full_mask = (
        fsed.select_pairs(oracle_logits, labels, gamma, 1) for gamma in (0.2, 0.4, 1)
    )
    assert low_mask.reshape(-1, 4).mean(0) == pytest.approx([0.2, 0.4, 0.6, 1], abs=0.04)
    assert (low_mask <= medium_mask).all()
    assert full_mask.all()


def test_kl_divergence_is_from_the_model_to_the_oracle():
    assert fsed.compute_kl_divergence(to_logits(0.8), to_logits(0.6)).item() == pytest.approx(
        0.091516, abs=1e-6
    )
    assert fsed.compute_kl_divergence(
        torch.tensor(200.0), torch.tensor(-200.0)
    ).item() == pytest.approx(200)


def test_anpo_losses_equal_known_values():
    reference, labels = to_logits((0.5, 0.7), (0.5, 0.7)), torch.tensor([True, False])
    initial_losses = anpo.compute_preference_losses(reference, reference, labels, 0.1, 10)
    updated_losses = anpo.compute_preference_losses(
        to_logits((0.4, 0.7), (0.4, 0.7)), reference, labels, 0.1, 10
    )
    assert initial_losses.tolist() == pytest.approx([math.log(2)] * 2)
    assert updated_losses.tolist() == pytest.approx([0.823389, 0.682052], abs=1e-6)


def test_anpo_is_insensitive_to_rounding_in_the_reference_logits(runner):
    stage = get_encoder_stage(runner, PAPER_FAIRTAG)
    reference = runner.get_output(stage.parents["reference"])
    shifted = {**reference.arrays, "logits": reference.arrays["logits"] + np.float32(1e-6)}
    output = recompute_stage(runner, stage, reference=replace(reference, arrays=shifted))
    expected = runner.get_output(stage).arrays["embeddings"]
    np.testing.assert_allclose(output.arrays["embeddings"], expected, atol=1e-3)


def test_triples_equal_the_reference():
    triple_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        endpoints = np.sort([rng.choice(10, 2, replace=False) for _ in range(40)])
        pairs, scores = (
            LabeledPairs(endpoints, rng.random(40) < 0.5),
            rng.integers(3, size=40) * 1.0,
        )
        sensitive = rng.integers(-1, 3, size=10)
        triples = anpo.find_triples(pairs, scores, sensitive).tolist()
        assert sorted(map(tuple, triples)) == sorted(
            text_lm.find_triples(endpoints, pairs.is_linked, scores, sensitive)
        )
        triple_count += len(triples)
    assert triple_count > 100


def test_oracle_selects_the_lowest_validation_loss(runner):
    output, metrics_by_step = record_validations(runner, SIMTEG | ONE_PASS | {"encoder.epochs": 8})
    best_step = min(metrics_by_step, key=lambda step: metrics_by_step[step]["val_loss"])
    assert (len(metrics_by_step), output.metrics["chosen_step"]) == (8, best_step)
    assert best_step < output.metrics["steps"]
    assert metrics_by_step[best_step].items() <= output.metrics.items()


def test_collapsed_oracle_is_an_error_under_strict_and_a_note_under_paper():
    runner = make_runner(texts=("",) * 200)
    values = ENCODERS["fairtag_no_anpo"] | SMALL_DECODER | {"encoder.epochs": 1}
    with pytest.raises(RunError, match="oracle collapsed"):
        runner.run(values)
    assert "collapsed" in runner.run(values | {"protocol": "paper"}).notes["oracle"]


def test_diverged_stage_raises_run_error(runner):
    with pytest.raises(RunError, match="learning rate"):
        runner.run(SIMTEG | {"encoder.lr": 1e30})


def test_reference_stage_counts_the_selected_pairs(runner):
    metrics = get_encoder_output(runner, ENCODERS["fairtag_no_anpo"]).metrics
    pair_types = ["positive_intra", "positive_inter", "negative_intra", "negative_inter"]
    kept_count, pair_count = (
        sum(metrics[f"{prefix}_{name}"] for name in pair_types) for prefix in ("kept", "pairs")
    )
    assert pair_count == 2 * 560
    assert 0.3 < kept_count / pair_count == metrics["kept_share"] < 1


def test_anpo_checkpoint_selection_follows_protocol(runner):
    output, metrics_by_step = record_validations(runner, FAIRTAG)
    minimums = {name: metrics_by_step[0][name] - 0.01 for name in ("val_auc", "val_accuracy")}
    eligible_steps = [
        step
        for step, step_metrics in metrics_by_step.items()
        if all(step_metrics[name] >= minimum for name, minimum in minimums.items())
    ]
    assert len(metrics_by_step) == 4
    assert output.metrics["chosen_step"] == min(
        eligible_steps, key=lambda step: metrics_by_step[step]["val_dp_m"]
    )
    output, metrics_by_step = record_validations(runner, PAPER_FAIRTAG | {"encoder.anpo_lr": 0.3})
    assert output.metrics["chosen_step"] == max(metrics_by_step) == output.metrics["steps"]


def test_anpo_returns_the_reference_without_eligible_checkpoints_or_triples(runner, weak_oracle):
    one_group_runner = make_runner(sensitive=np.zeros(200, dtype=np.int64))
    for case_runner, values, reason in [
        (runner, FAIRTAG | {"encoder.anpo_lr": 0.3}, "no checkpoint"),
        (one_group_runner, FAIRTAG | STRICT_FEW_STEPS, "no node"),
    ]:
        stage = get_encoder_stage(case_runner, values)
        output, reference = (
            case_runner.get_output(stage),
            case_runner.get_output(stage.parents["reference"]),
        )
        np.testing.assert_equal(output.arrays, reference.arrays)
        np.testing.assert_equal(output.weights, reference.weights)
        assert reason in case_runner.run(values | SMALL_DECODER).notes["anpo"]
