"""Contract tests of every encoder and decoder in the catalogs."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch

from ray_fair.core.stages import list_ancestors
from ray_fair.link import splits
from ray_fair.link.decoders import training
from ray_fair.link.decoders.graph import MaskedGraph, TrainingGraph
from ray_fair.link.encoders import anpo
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.pipelines import link_plan
from tests.harness import assert_matches_snapshot, needs_cuda
from tests.link.decoders.factories import get_pairs
from tests.link.factories import (
    ENCODERS,
    FAIRTAG,
    SMALL_DECODER,
    STRICT_FEW_STEPS,
    make_runner,
)


def iterate_decoder_cases():
    for name, method in link_plan.CATALOGS["decoder"].items():
        if not method.entry:
            yield f"decoder_{name}", ENCODERS["simteg"] | {"decoder": name}
            continue
        fields = method.params.model_fields
        for edges in ("all", "fairdrop", *(["dropedge"] if "edge_dropout" in fields else [])):
            suffix = "" if edges == fields["edges"].default else f"_{edges}"
            yield (
                f"decoder_{name}{suffix}",
                SMALL_DECODER | {"decoder": name, "decoder.edges": edges},
            )


DECODER_CASES = dict(iterate_decoder_cases())
ENCODER_CASES = {
    f"encoder_{name}": ENCODERS[name] | SMALL_DECODER for name in link_plan.CATALOGS["encoder"]
}
CASES = ENCODER_CASES | DECODER_CASES


@pytest.fixture
def trained_pairs(monkeypatch):
    """Every pair that enters a loss, FSED, a triple or a decoder's graph, by function name."""
    recorded = defaultdict(set)

    def wrap_function(name, function, extract_pairs):
        def record_pairs(*arguments):
            recorded[name].update(map(frozenset, extract_pairs(*arguments).reshape(-1, 2).tolist()))
            return function(*arguments)

        return record_pairs

    for owner, name, extract_pairs in [
        (LinkPredictor, "compute_logits", lambda predictor, endpoints: endpoints),
        (splits.LabeledPairs, "get_type_masks", lambda pairs, sensitive: pairs.endpoints),
        (anpo, "find_triples", lambda pairs, logits, sensitive: pairs.endpoints),
        (training, "compute_link_loss", list_loss_pairs),
    ]:
        monkeypatch.setattr(owner, name, wrap_function(name, getattr(owner, name), extract_pairs))

    def wrap_constructor(name, constructor):
        def record_edges(graph, *arguments):
            constructor(graph, *arguments)
            recorded[name].update(map(frozenset, get_pairs(graph.edges).tolist()))
            recorded[name].update(map(frozenset, graph.unmasked.train_edges[0].tolist()))

        return record_edges

    for name, owner in [("graph", TrainingGraph), ("masked_graph", MaskedGraph)]:
        monkeypatch.setattr(owner, "__init__", wrap_constructor(name, owner.__init__))
    return recorded


def list_loss_pairs(states, sample, negatives):
    return np.vstack([get_pairs(sample.graph.unmasked.undirected_edges), get_pairs(negatives)])


def find_leaks(trained_pairs, runner, seed):
    split = splits.get_link_split(runner.get_output(runner.data), seed)
    held_out = set(
        map(frozenset, np.concatenate([split.val.endpoints, split.test.endpoints]).tolist())
    )
    return {name for name, pairs in trained_pairs.items() if pairs & held_out}


@pytest.mark.parametrize("case", CASES)
def test_is_deterministic_and_trains_on_no_held_out_pair(runner, trained_pairs, weak_oracle, case):
    values = CASES[case] | (STRICT_FEW_STEPS if "encoder.epochs" in CASES[case] else {})
    training_stage = runner.plan(values)
    (expected,) = runner.train([training_stage])
    # Each parent stage is the last stage of another encoder, whose own case recomputes it.
    new_runner, encoder_stage = make_runner(), training_stage.parents["embeddings"]
    new_runner.outputs |= {
        stage.key: runner.get_output(stage)
        for stage in encoder_stage.parents.values()
        if stage.fine_tunes
    }
    torch.rand(3)
    state = torch.get_rng_state()
    np.testing.assert_equal(vars(new_runner.run(values)), vars(expected))
    assert torch.equal(torch.get_rng_state(), state)

    assert not find_leaks(trained_pairs, runner, 1)
    assert ("compute_logits" in trained_pairs) == encoder_stage.fine_tunes
    assert (
        ("graph" in trained_pairs)
        == ("compute_link_loss" in trained_pairs)
        == bool(expected.curves)
    )


@pytest.mark.parametrize("case", CASES)
def test_learns_and_matches_snapshot(runner, case):
    training_stage = runner.plan(CASES[case])
    (output,) = runner.train([training_stage])
    outputs = [output]
    if case == "decoder_fairgt_fairdrop":
        # The test AUC has mean 0.68 and standard deviation 0.04, so it is averaged over seeds.
        outputs += runner.train([runner.plan(CASES[case], seed) for seed in range(2, 11)])
    assert np.mean([run.metrics["test_auc"] for run in outputs]) > 0.65
    assert not output.collapsed
    versions = [stage.version for stage in (*list_ancestors([training_stage]), training_stage)]
    assert_matches_snapshot(case, versions, output.curves.get("loss", [output.metrics["val_auc"]]))


def test_every_encoder_works_with_every_decoder(runner):
    decoders = [name for name, method in link_plan.CATALOGS["decoder"].items() if method.entry]
    shapes = itertools.cycle([(4, 1), (36, 2), (8, 5)])
    for (encoder, decoder), shape in zip(
        itertools.product(ENCODERS, decoders), shapes, strict=False
    ):
        sizes = {"decoder.hidden": shape[0], "decoder.layers": shape[1], "decoder.epochs": 1}
        output = runner.run(ENCODERS[encoder] | sizes | {"decoder": decoder})
        assert 0 < output.metrics["test_auc"] < 1


@pytest.mark.parametrize(
    ("protocol", "expected_leaks"),
    [
        ("strict", set()),
        ("paper", {"compute_logits", "get_type_masks", "find_triples", "compute_link_loss"}),
    ],
)
def test_held_out_pairs_reach_training_only_under_paper(
    trained_pairs, weak_oracle, protocol, expected_leaks
):
    runner = make_runner()
    values = (
        FAIRTAG
        | STRICT_FEW_STEPS
        | SMALL_DECODER
        | {"protocol": protocol, "decoder.edges": "fairdrop"}
    )
    assert runner.run(values, seed=2).error is None
    assert len(trained_pairs) == 6
    assert find_leaks(trained_pairs, runner, 2) == expected_leaks


@needs_cuda
@pytest.mark.parametrize("case", CASES)
def test_learns_on_cuda(case):
    precision = {"encoder.precision": "bfloat16"} if "encoder.lm" in CASES[case] else {}
    output = make_runner("cuda").run(CASES[case] | precision)
    assert output.metrics["test_auc"] > 0.6
