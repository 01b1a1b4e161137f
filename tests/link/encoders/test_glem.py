import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ray_fair.link.encoders import glem
from ray_fair.link.lm.head import LinkHead
from ray_fair.link.splits import create_adjacency, split_edges
from ray_fair.metrics.link import compute_link_auc
from tests.link.factories import (
    GLEM,
    ONE_PASS,
    RING_EDGES,
    RecordingContext,
    get_encoder_stage,
    make_text_graph,
    recompute_stage,
    to_unordered_pairs,
)


def has_two_step_walk(pool, split):
    adjacency = create_adjacency(split.train_edges, split.node_count)
    return (adjacency @ adjacency).toarray()[*pool.T] > 0


@pytest.mark.parametrize("seed", range(5))
def test_pool_is_half_two_step_pairs_and_excludes_labeled_and_held_out_pairs(seed):
    split = split_edges(make_text_graph().edges, 200, seed)
    labeled = to_unordered_pairs(split.draw_pair_set("strict", seed).endpoints)
    pool = glem.draw_pool(split, "strict", seed, 0.5)
    assert len(to_unordered_pairs(pool)) == len(pool) == 560
    assert (pool[:, 0] < pool[:, 1]).all()
    assert not to_unordered_pairs(pool) & (
        labeled | to_unordered_pairs(split.val.endpoints) | to_unordered_pairs(split.test.endpoints)
    )
    is_two_step = has_two_step_walk(pool, split)
    assert is_two_step[:280].all()
    assert is_two_step[280:].mean() < 0.2


def test_pool_of_a_small_graph_has_every_allowed_pair():
    split = split_edges(RING_EDGES, 12, 1)
    excluded = to_unordered_pairs(split.get_excluded_pairs("strict")) | to_unordered_pairs(
        split.draw_pair_set("strict", 1).endpoints
    )
    assert len(glem.draw_pool(split, "strict", 1, 10)) == 66 - len(excluded)


def test_round_starts_from_the_oracle_and_trains_one_epoch(runner):
    stage, context = get_encoder_stage(runner, GLEM), RecordingContext()
    output = recompute_stage(runner, stage, context)
    oracle, (step, initial_metrics) = runner.get_output(stage.parents["start"]), context.logged[0]
    assert (step, initial_metrics["val_loss"]) == (0, oracle.metrics["val_loss"])
    assert output.metrics["pseudo_labels"] == 560
    assert output.metrics["chosen_step"] == output.metrics["steps"] == np.ceil(1680 / 64)
    assert not np.allclose(output.arrays["embeddings"], oracle.arrays["embeddings"])


def compute_head_logits(output, endpoints):
    embeddings = torch.tensor(output.arrays["embeddings"])
    return LinkHead.from_arrays(output.arrays).score_pairs(embeddings, endpoints)


def compute_distillation_loss(logits, teacher_logits):
    targets = torch.tensor(teacher_logits).sigmoid()
    return binary_cross_entropy_with_logits(torch.tensor(logits), targets).item()


def test_alpha_lowers_the_distillation_loss_of_both_models(runner):
    values = GLEM | ONE_PASS | {"encoder.rounds": 2, "encoder.teacher_epochs": 30}
    teacher = get_encoder_stage(runner, values).parents["teacher"]
    first_round = teacher.parents["start"]
    teacher_arrays = runner.get_output(first_round.parents["teacher"]).arrays
    pool, student_logits = (
        teacher_arrays["pool"],
        compute_head_logits(runner.get_output(first_round), teacher_arrays["pool"]),
    )
    assert compute_link_auc(teacher_arrays["logits"], np.arange(560) < 280) > 0.6

    baseline, distilled = (
        compute_head_logits(recompute_stage(runner, first_round, alpha=alpha), pool)
        for alpha in (0, 1)
    )
    assert compute_distillation_loss(
        distilled, teacher_arrays["logits"]
    ) < compute_distillation_loss(baseline, teacher_arrays["logits"])
    assert teacher.settings["alpha"] == 0.5
    baseline, distilled = (
        recompute_stage(runner, teacher, alpha=alpha).arrays["logits"] for alpha in (0, 0.5)
    )
    assert compute_distillation_loss(distilled, student_logits) < compute_distillation_loss(
        baseline, student_logits
    )
