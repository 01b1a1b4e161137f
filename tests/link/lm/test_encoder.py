"""Each optimization of the text encoder equals the reference Transformers computation."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from ray_fair.link.encoders import anpo, fsed, glem, oracle
from ray_fair.link.lm.batching import create_layout, split_micro_batches
from ray_fair.link.lm.precision import get_float32_fallback_reason
from ray_fair.link.lm.resolution import resolve_model
from ray_fair.link.lm.trainer import accumulate_gradients
from ray_fair.link.splits import LabeledPairs
from ray_fair.nn.random import fork_seeded_rng
from tests.link.factories import DEVICES, SIMTEG, TOP_LORA, get_shared_runner, make_predictor
from tests.oracles import text_lm

CPU = torch.device("cpu")
UNPADDED_TYPES = ["bert", "roberta", "t5"]
TUNINGS = {
    "full": {},
    "lora": {"encoder.tuning": "lora"},
    "top": {"encoder.train_layers": 2},
    "top_lora": TOP_LORA,
}
BATCH = np.random.default_rng(0).permutation(800)[:24]


def make_small_predictor(runner, model_name, overrides):
    values = {"encoder.precision": "float32", "encoder.micro_batch_tokens": 300}
    predictor = make_predictor(runner, SIMTEG | values | {"encoder.lm": model_name} | overrides)
    predictor.encoder.max_padding = 2
    # An adapter is initialized to zero, which would hide errors in its computation.
    with fork_seeded_rng(0, CPU), torch.no_grad():
        for name, weight in predictor.model.named_parameters():
            if "lora_B" in name:
                weight.copy_(0.1 * torch.randn(weight.shape))
    return predictor


def make_predictor_and_reference(runner, model_name, overrides=None):
    predictor = make_small_predictor(runner, model_name, overrides or {})
    source, texts = resolve_model(model_name), runner.dataset.texts
    reference = text_lm.ReferenceLinkPredictor(source, predictor.params, texts)
    return predictor, reference.copy_weights(predictor)


def compute_loss_and_gradients(predictor, objective=None):
    objective = objective or oracle.create_objective(predictor)
    loss = accumulate_gradients(predictor, objective, BATCH, step=0)
    return [loss, *(weight.grad for weight in predictor.get_parameters())]


def assert_equal_gradients(predictor, objective, reference, reference_loss):
    expected = [reference_loss, *torch.autograd.grad(reference_loss, reference.get_parameters())]
    actual = compute_loss_and_gradients(predictor, objective)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "tuning"),
    [
        *((name, tuning) for name in [*UNPADDED_TYPES, "deberta-v2"] for tuning in TUNINGS),
        # These two have fused query-key-value projections.
        ("modernbert", "lora"),
        ("modernbert", "top_lora"),
        ("deberta", "lora"),
    ],
)
def test_embeddings_loss_and_gradients_equal_the_reference(
    get_model_directory, model_type, tuning, device
):
    predictor, reference = make_predictor_and_reference(
        get_shared_runner(device), get_model_directory(model_type), TUNINGS[tuning]
    )
    encoder, pairs = predictor.encoder, predictor.pairs
    has_frozen_states = tuning.startswith("top") and model_type in UNPADDED_TYPES
    assert (encoder.frozen_states is not None) == has_frozen_states
    assert bool(encoder.cached_projections) == (has_frozen_states and tuning == "top_lora")
    encoder.tokens_per_pass, nodes = 200, np.arange(60, 0, -2)
    expected = reference.embed_nodes(nodes)
    torch.testing.assert_close(encoder.embed_nodes(nodes), expected, atol=1e-5, rtol=1e-4)
    loss = text_lm.compute_label_loss(reference(pairs.endpoints[BATCH]), pairs.is_linked[BATCH])
    assert_equal_gradients(predictor, oracle.create_objective(predictor), reference, loss)


def test_fsed_objective_equals_the_reference(runner):
    predictor, reference = make_predictor_and_reference(runner, "tiny")
    pairs, rng = predictor.pairs, np.random.default_rng(0)
    oracle_logits = rng.standard_normal(len(pairs.endpoints), dtype=np.float32)
    is_selected = rng.random(len(oracle_logits)) < 0.5
    targets = (values[BATCH] for values in (pairs.is_linked, oracle_logits, is_selected))
    loss = text_lm.compute_fsed_loss(reference(pairs.endpoints[BATCH]), *targets)
    objective = fsed.create_objective(predictor, oracle_logits, is_selected)
    assert_equal_gradients(predictor, objective, reference, loss)


def test_glem_objective_equals_the_reference(runner):
    predictor, reference = make_predictor_and_reference(runner, "tiny")
    # With only 400 labeled pairs, `BATCH` also indexes the pool.
    pool, labeled = predictor.pairs.endpoints[:400], predictor.pairs.endpoints[400:800]
    pairs = predictor.pairs = LabeledPairs.from_edges(*np.split(labeled, 2))
    teacher_logits = np.random.default_rng(0).standard_normal(len(pool), dtype=np.float32)
    labeled_rows, pool_rows = BATCH[BATCH < 400], BATCH[BATCH >= 400] - 400
    label_loss = text_lm.compute_label_loss(
        reference(pairs.endpoints[labeled_rows]), pairs.is_linked[labeled_rows]
    )
    distillation_loss = text_lm.compute_label_loss(
        reference(pool[pool_rows]), expit(teacher_logits[pool_rows])
    )
    loss = 0.7 * label_loss + 0.3 * distillation_loss
    objective = glem.create_objective(predictor, pool, teacher_logits, 0.3)
    assert_equal_gradients(predictor, objective, reference, loss)


def test_anpo_objective_equals_the_reference(runner):
    predictor, reference = make_predictor_and_reference(runner, "tiny")
    pairs = predictor.pairs
    logits = np.random.default_rng(0).standard_normal(len(pairs.endpoints), dtype=np.float32)
    triples = anpo.find_triples(pairs, logits, predictor.sensitive)[BATCH]
    labels = pairs.is_linked[triples[:, 0]]
    assert 0 < labels.sum() < len(labels)
    loss = text_lm.compute_anpo_loss(
        reference(pairs.endpoints[triples]), logits[triples], labels, 0.3, 10
    )
    objective = anpo.create_objective(predictor, logits, 0.3, 10)
    assert_equal_gradients(predictor, objective, reference, loss)


@pytest.mark.parametrize("tuning", ["full", "top_lora"])
@pytest.mark.parametrize("model_type", ["bert", "t5", "deberta-v2"])
def test_checkpointing_preserves_gradients_with_dropout(
    runner, get_model_directory, model_type, tuning
):
    def run_step(uses_checkpointing, uses_dropout):
        overrides = TUNINGS[tuning] | {"encoder.gradient_checkpointing": uses_checkpointing}
        predictor = make_small_predictor(runner, get_model_directory(model_type), overrides)
        predictor.set_dropout(uses_dropout)
        predictor.head.eval()
        return compute_loss_and_gradients(predictor)

    expected = run_step(False, True)
    torch.testing.assert_close(run_step(True, True), expected)
    assert run_step(False, False)[0] != expected[0]


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_dropout_has_the_mean_and_variance_of_the_reference(
    runner, get_model_directory, model_type
):
    predictor, reference = make_predictor_and_reference(runner, get_model_directory(model_type))
    predictor.set_dropout(True)
    reference.set_dropout(True)
    nodes = np.tile([3, 4, 5], 700)
    with fork_seeded_rng(0, CPU), torch.no_grad():
        actual = predictor.encoder(nodes).view(700, -1)
        expected = reference.embed_nodes(nodes).view(700, -1)
    assert actual.std(0).mean().item() == pytest.approx(expected.std(0).mean().item(), rel=0.04)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 0.25 * expected.std(0)).all()


def compute_loss_in_each_precision(runner, model_name, overrides):
    losses = []
    for precision in ("float32", "bfloat16"):
        predictor = make_small_predictor(
            runner, model_name, overrides | {"encoder.precision": precision}
        )
        predictor.set_dropout(True)
        loss, *gradients = compute_loss_and_gradients(predictor)
        assert all(
            gradient.dtype == torch.float32 and gradient.isfinite().all() for gradient in gradients
        )
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("tuning", ["full", "top_lora"])
@pytest.mark.parametrize("model_type", ["bert", "t5", "deberta-v2"])
def test_bfloat16_loss_is_close_to_float32(runner, get_model_directory, model_type, tuning):
    losses = compute_loss_in_each_precision(
        runner, get_model_directory(model_type), TUNINGS[tuning]
    )
    assert 0 < abs(losses[0] - losses[1]) < 0.01


def test_deberta_v1_computes_in_float32(runner, get_model_directory):
    losses = compute_loss_in_each_precision(runner, get_model_directory("deberta"), {})
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("compute_capability", "is_native"), [(7, False), (8, True), (9, True)])
def test_gpu_uses_bfloat16_only_if_it_is_native(monkeypatch, compute_capability, is_native):
    properties = type("DeviceProperties", (), {"major": compute_capability})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert (
        get_float32_fallback_reason(resolve_model("tiny"), torch.device("cuda")) is None
    ) == is_native
    assert get_float32_fallback_reason(resolve_model("tiny"), CPU) is None


def test_layouts_limit_padding_and_micro_batches_partition_the_batch():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        lengths, max_padding = rng.integers(1, 40, size=rng.integers(2, 30)), seed % 7
        starts = np.cumsum(lengths) - lengths
        layout = create_layout(starts, lengths, -1, max_padding, CPU)
        token_count = len(layout.token_indices) - layout.trailing_padding_count
        assert token_count <= lengths.sum() + max_padding * len(lengths)
        means = layout.pool_tokens(layout.token_indices[:, None])[:, 0]
        np.testing.assert_allclose(means, starts + (lengths - 1) / 2, rtol=1e-6)

        examples = rng.integers(len(lengths), size=(rng.integers(1, 20), 2 + seed % 2 * 2))
        micro_batches = split_micro_batches(examples, lengths, token_budget=1 + 10 * seed)
        assert sorted(np.concatenate(micro_batches)) == list(range(len(examples)))
        assert all(len(rows) for rows in micro_batches)
