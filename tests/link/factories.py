"""Factories for a small text graph, fast encoder settings and small Transformers models."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from ray_fair.core.stages import StageContext
from ray_fair.data.sources import load_dataset
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.loading import load_tokenizer
from ray_fair.link.lm.resolution import resolve_model
from ray_fair.nn.random import fork_seeded_rng
from ray_fair.pipelines import link_plan
from tests.harness import InMemoryRunner, needs_cuda

SIMTEG = {
    "encoder": "simteg",
    "encoder.lm": "tiny",
    "encoder.lr": 5e-3,
    "encoder.epochs": 2,
    "encoder.batch_size": 64,
    "encoder.micro_batch_tokens": 512,
}
ANPO = {"encoder.anpo_lr": 1e-3, "encoder.anpo_epochs": 1, "encoder.anpo_evals": 3}
FAIRTAG = SIMTEG | ANPO | {"encoder": "fairtag"}
GLEM = SIMTEG | {"encoder": "glem", "encoder.teacher_epochs": 10}
ENCODERS = {
    "shallow": {},
    "vanilla": {"encoder": "vanilla", "encoder.lm": "tiny"},
    "simteg": SIMTEG,
    "glem": GLEM,
    "fairtag": FAIRTAG,
    "fairtag_no_anpo": SIMTEG | {"encoder": "fairtag_no_anpo"},
    "fairtag_no_fsed": FAIRTAG | {"encoder": "fairtag_no_fsed"},
}
SMALL_DECODER = {"decoder.epochs": 12, "decoder.hidden": 16, "decoder.lr": 0.01}
TOP_LORA = {"encoder.tuning": "lora", "encoder.train_layers": 1}
# Overrides for tests that need no accurate model. Under `paper` a weak oracle is not an error.
FEW_STEPS = {
    "protocol": "paper",
    "encoder.epochs": 1,
    "encoder.max_length": 8,
    "encoder.batch_size": 280,
    "encoder.micro_batch_tokens": 1000,
}
# Needs the `weak_oracle` fixture, because `strict` rejects an oracle with a low validation AUC.
STRICT_FEW_STEPS = FEW_STEPS | {"protocol": "strict", "encoder.epochs": 2}
# Overrides that encode each batch in one pass, which is faster but draws other dropout masks.
ONE_PASS = {"encoder.micro_batch_tokens": 8192}

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
RING_EDGES = np.array(sorted(sorted((node, (node + 1) % 12)) for node in range(12)))


@cache
def make_text_graph():
    """Return a synthetic graph whose texts differ in length, so that batches need padding."""
    graph = load_dataset("synthetic_text", text=True, nodes=200)
    repeated_word_counts = np.random.default_rng(0).integers(8, size=len(graph.texts))
    texts = (
        " ".join([text, *text.split()[:word_count]])
        for text, word_count in zip(graph.texts, repeated_word_counts, strict=True)
    )
    return replace(graph, texts=tuple(texts))


def make_runner(device="cpu", **graph_changes):
    return InMemoryRunner(replace(make_text_graph(), **graph_changes), link_plan, device=device)


def get_shared_runner(device="cpu"):
    """Return a runner that caches its stage outputs across tests."""
    return _make_cached_runner(device)


_make_cached_runner = cache(make_runner)


def allow_weak_oracle(monkeypatch):
    monkeypatch.setattr("ray_fair.link.encoders.oracle._MIN_VALIDATION_AUC", 0)


def get_encoder_stage(runner, values, seed=1):
    return runner.plan(values, seed).parents["embeddings"]


def get_encoder_output(runner, values):
    return runner.get_output(get_encoder_stage(runner, values))


def recompute_stage(runner, stage, context=None, **overrides):
    """Call the entry of `stage` on its parents' cached outputs, with arguments overridden."""
    return stage.load_entry()(
        context or runner.context, **stage.build_arguments(runner.get_output) | overrides
    )


def make_predictor(runner, values):
    """Return the oracle's predictor before its first step."""
    arguments = get_encoder_stage(runner, values).build_arguments(runner.get_output)
    del arguments["lr"], arguments["epochs"]
    return LinkPredictor(runner.context, "oracle", **arguments)


def to_unordered_pairs(endpoints):
    return {frozenset(pair) for pair in endpoints.tolist()}


class RecordingContext(StageContext):
    def __init__(self):
        super().__init__()
        self.logged, self.checkpoint = [], None

    def log(self, step, metrics):
        self.logged.append((step, dict(metrics)))

    def save_checkpoint(self, state):
        self.checkpoint = state

    def load_checkpoint(self):
        return self.checkpoint


def save_small_model(model_type, directory):
    """Save an untrained Transformers model with the tokenizer of `tiny`, and return its path."""
    if model_type == "t5":
        sizes = {"d_model": 16, "num_layers": 3, "num_heads": 2, "d_kv": 4, "d_ff": 32}
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 32, "max_position_embeddings": 514, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=80, pad_token_id=0, **sizes)
    with fork_seeded_rng(0, torch.device("cpu")):
        transformers.AutoModel.from_config(config).save_pretrained(directory)
    load_tokenizer(resolve_model("tiny"), make_text_graph().texts).save_pretrained(directory)
    return str(directory)
