from dataclasses import replace

import numpy as np
import pytest

from ray_fair.link import splits
from ray_fair.link.decoders.scoring import DecoderResult, HeldOutLogits
from ray_fair.link.encoders.stages import STAGE_VERSIONS
from ray_fair.metrics.link import compute_embedding_distances
from ray_fair.pipelines import link_run
from tests.harness import assert_matches_snapshot
from tests.link.factories import (
    FAIRTAG,
    GLEM,
    SIMTEG,
    SMALL_DECODER,
    STRICT_FEW_STEPS,
    TOP_LORA,
    get_encoder_output,
    get_encoder_stage,
    make_runner,
    make_text_graph,
)


def test_frozen_layers_match_snapshot(runner):
    stage = get_encoder_stage(runner, FAIRTAG | TOP_LORA).parents["frozen_layers"]
    states = runner.get_output(stage).arrays["states"]
    assert_matches_snapshot("encoder_frozen_layers", STAGE_VERSIONS["frozen_layers"], states[5, :8])


def test_run_is_independent_of_its_pack(runner):
    other_output, output = runner.train([runner.plan(SMALL_DECODER, seed) for seed in (2, 1)])
    np.testing.assert_equal(vars(output), vars(runner.run(SMALL_DECODER)))
    assert other_output.curves != output.curves


@pytest.mark.parametrize("values", [SMALL_DECODER, SIMTEG | {"decoder": "head"}])
def test_run_records_embedding_distances_and_pair_counts(runner, values):
    metrics, oracle = runner.run(values).metrics, get_encoder_output(runner, SIMTEG)
    embeddings = link_run.get_embeddings(get_encoder_output(runner, values))
    assert (
        compute_embedding_distances(embeddings, runner.dataset.sensitive)[0].items()
        <= metrics.items()
    )
    pair_counts = {name: count for name, count in metrics.items() if name.startswith("pairs_")}
    assert (len(pair_counts), sum(pair_counts.values())) == (4, 2 * 560)
    assert pair_counts.items() <= oracle.metrics.items()
    assert pair_counts["pairs_positive_intra"] > pair_counts["pairs_positive_inter"]


@pytest.mark.parametrize("values", [SMALL_DECODER, {"decoder": "head"}])
def test_pack_with_different_embeddings_equals_single_runs(runner, values):
    pack = [runner.plan(encoder | values) for encoder in (SIMTEG, FAIRTAG)]
    assert pack[0].pack == pack[1].pack
    for training, output in zip(pack, runner.train(pack), strict=True):
        (expected,) = runner.train([training])
        assert output.metrics == pytest.approx(expected.metrics, abs=1e-5, nan_ok=True)
        assert output.notes == expected.notes


def test_diverged_decoder_does_not_fail_its_pack(runner):
    failed, finished = runner.train(
        [runner.plan(SMALL_DECODER | {"decoder.lr": lr}) for lr in (1e30, 0.01)]
    )
    assert "diverged" in failed.error
    assert finished.error is None


def test_constant_predictor_is_marked_collapsed():
    runner = make_runner(features=0 * make_text_graph().features)
    assert runner.run(SMALL_DECODER | {"decoder.layers": 1}).collapsed


def test_paper_protocol_selects_threshold_on_last_epoch_test_logits(runner):
    split = splits.get_link_split(runner.get_output(runner.data), 1)

    def make_logits(pairs, edge_logit, non_edge_logit):
        return np.where(pairs.is_linked, edge_logit, non_edge_logit).astype(np.float32)

    result = DecoderResult(
        best=HeldOutLogits(make_logits(split.val, 5, 4), make_logits(split.test, 4, 3)),
        last=HeldOutLogits(make_logits(split.val, -1, 2), make_logits(split.test, 2, 0.5)),
    )
    names = ("val_auc", "test_auc", "val_accuracy", "test_accuracy", "test_threshold")
    expected = {"strict": [1, 1, 1, 0.5, 0.993307], "paper": [1, 1, 0, 1, 0.65]}
    for protocol, values in expected.items():
        metrics, _ = link_run.evaluate_result(result, split, runner.dataset.sensitive, protocol)
        assert [metrics[name] for name in names] == pytest.approx(values)


@pytest.mark.parametrize("encoder", [FAIRTAG | STRICT_FEW_STEPS, GLEM | STRICT_FEW_STEPS])
def test_test_labels_affect_no_weight_threshold_or_selection(
    runner, weak_oracle, monkeypatch, encoder
):
    expected, weights = (
        runner.run(encoder | SMALL_DECODER),
        get_encoder_output(runner, encoder).weights,
    )
    split_edges = splits.split_edges

    def split_with_flipped_labels(*arguments):
        split = split_edges(*arguments)
        return replace(split, test=splits.LabeledPairs(split.test.endpoints, ~split.test.is_linked))

    monkeypatch.setattr(splits, "split_edges", split_with_flipped_labels)
    new_runner = make_runner()
    output = new_runner.run(encoder | SMALL_DECODER)
    assert output.metrics["test_auc"] == pytest.approx(1 - expected.metrics["test_auc"])
    unchanged = [name for name in output.metrics if name.startswith("val_") or "threshold" in name]
    assert all(output.metrics[name] == expected.metrics[name] for name in unchanged)
    assert output.curves == expected.curves
    np.testing.assert_equal(get_encoder_output(new_runner, encoder).weights, weights)
