import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import distributed

from ray_fair.core.seeds import create_rng
from ray_fair.core.stages import list_ancestors
from ray_fair.link.encoders import oracle
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.resolution import resolve_model
from ray_fair.link.lm.trainer import FineTuner, TuningSchedule
from ray_fair.training.checkpoints import Checkpointer
from tests.link.factories import (
    FAIRTAG,
    FEW_STEPS,
    GLEM,
    SIMTEG,
    STRICT_FEW_STEPS,
    TOP_LORA,
    RecordingContext,
    allow_weak_oracle,
    get_encoder_stage,
    make_predictor,
    make_runner,
    recompute_stage,
)
from tests.oracles import text_lm

# `strict` selects among ANPO's checkpoints and `paper` keeps the last, so both are covered.
ENCODER_SETTINGS = [
    FAIRTAG | STRICT_FEW_STEPS,
    FAIRTAG | TOP_LORA | FEW_STEPS,
    GLEM | FEW_STEPS,
]


def get_tuning_stages(runner, *settings):
    stages = list_ancestors(runner.plan(values) for values in settings)
    return [stage for stage in stages if stage.fine_tunes]


def test_fine_tuner_equals_the_reference_loop(runner, get_model_directory):
    model_name = get_model_directory("bert")
    values = {"encoder.lm": model_name, "encoder.precision": "float32", "encoder.batch_size": 250}
    predictor = make_predictor(runner, SIMTEG | values)
    source, texts = resolve_model(model_name), runner.dataset.texts
    reference = text_lm.ReferenceLinkPredictor(source, predictor.params, texts)
    reference.copy_weights(predictor)
    pairs, optimizer = predictor.pairs, text_lm.ReferenceOptimizer(reference, 0.01, step_count=10)
    # The loss is scaled by 5 so that the gradient is clipped.
    for epoch in range(2):
        order = create_rng(predictor.seed, "order", epoch).permutation(len(pairs.endpoints))
        for batch in np.split(order, range(250, len(order), 250)):
            logits = reference(pairs.endpoints[batch])
            optimizer.step(5 * text_lm.compute_label_loss(logits, pairs.is_linked[batch]))

    objective = oracle.create_objective(predictor)
    scaled = replace(
        objective, compute_losses=lambda *inputs: 5 * objective.compute_losses(*inputs)
    )
    schedule = TuningSchedule(lr=0.01, epoch_count=2, validation_count=1, uses_dropout=False)
    actual = FineTuner(predictor, scaled, schedule).fit().arrays
    with torch.no_grad():
        expected_embeddings = reference.embed_nodes(range(200))
        np.testing.assert_allclose(actual["embeddings"], expected_embeddings, atol=1e-4)
        np.testing.assert_allclose(actual["logits"], reference(pairs.endpoints), atol=1e-4)


class SimulatedCrash(Exception):
    pass


class CrashingContext(RecordingContext):
    """Crashes in each attempt, at the first `log` call after `steps_per_attempt` steps."""

    def __init__(self, steps_per_attempt):
        super().__init__()
        self.steps_per_attempt, self.crash_step = steps_per_attempt, 0

    def load_checkpoint(self):
        self.crash_step += self.steps_per_attempt
        return super().load_checkpoint()

    def log(self, step, metrics):
        if step > self.crash_step:
            raise SimulatedCrash


@pytest.mark.parametrize("values", ENCODER_SETTINGS)
def test_crashed_stage_resumes_to_identical_output(runner, weak_oracle, monkeypatch, values):
    monkeypatch.setattr(Checkpointer, "is_due", lambda *_, **__: True)
    for stage in get_tuning_stages(runner, values):
        expected = runner.get_output(stage)
        context = CrashingContext(steps_per_attempt=expected.metrics["steps"] // 3 + 1)
        output, crash_count = None, 0
        while output is None and crash_count < 5:
            try:
                output = recompute_stage(runner, stage, context)
            except SimulatedCrash:
                crash_count += 1
        assert 0 < crash_count < 5
        np.testing.assert_equal(vars(output), vars(expected))


def test_saves_a_checkpoint_after_the_first_epoch_by_default(runner):
    stage = get_encoder_stage(runner, SIMTEG | FEW_STEPS | {"encoder.epochs": 2})
    context = RecordingContext()
    output = recompute_stage(runner, stage, context)
    assert context.checkpoint["done"] == output.metrics["steps"] / 2
    assert all(isinstance(array, np.ndarray) for array in context.checkpoint.values())


def run_worker(rank, rendezvous_path):
    """Return the outputs of all tuning stages, and this rank's training text count."""
    text_counts, compute_logits = [], LinkPredictor.compute_logits

    def count_texts(predictor, endpoints):
        text_counts.append(len(np.unique(endpoints)))
        return compute_logits(predictor, endpoints)

    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_weak_oracle(monkeypatch)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
        monkeypatch.setattr(LinkPredictor, "compute_logits", count_texts)
        distributed.init_process_group(
            "gloo", f"file://{rendezvous_path}", timedelta(minutes=5), world_size=2, rank=rank
        )
        try:
            runner = make_runner()
            outputs = list(map(runner.get_output, get_tuning_stages(runner, *ENCODER_SETTINGS)))
        finally:
            distributed.destroy_process_group()
    return outputs, sum(text_counts)


def test_two_workers_match_single_worker_with_dropout(runner, weak_oracle, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(run_worker, 1, tmp_path / "rendezvous")
        outputs, text_count = run_worker(0, tmp_path / "rendezvous")
        other_outputs, other_text_count = future.result()
    assert 0.3 < text_count / (text_count + other_text_count) < 0.7
    np.testing.assert_equal(list(map(vars, outputs)), list(map(vars, other_outputs)))
    for actual, stage in zip(outputs, get_tuning_stages(runner, *ENCODER_SETTINGS), strict=True):
        expected = runner.get_output(stage)
        assert actual.metrics["chosen_step"] == expected.metrics["chosen_step"]
        for name, array in expected.arrays.items():
            np.testing.assert_allclose(actual.arrays[name], array, atol=1e-3)
