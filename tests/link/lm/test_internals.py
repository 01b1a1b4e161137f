"""These tests fail when Transformers or PEFT changes what `lm/internals.py` depends on."""

import pytest
import torch
from torch import nn

from ray_fair.link.lm.internals import (
    add_lora_update,
    get_base_layer,
    get_bert_modules,
    get_t5_modules,
)
from ray_fair.link.lm.loading import enable_tuning, load_model
from ray_fair.link.lm.params import TunedParams
from ray_fair.link.lm.resolution import resolve_model


def collect_modules(value):
    if isinstance(value, nn.Module):
        return set(value.modules())
    if isinstance(value, tuple | list):
        return set().union(*map(collect_modules, value))
    return set()


@pytest.mark.parametrize(
    ("model_type", "get_modules", "expected_unused"),
    [
        ("bert", get_bert_modules, ["pooler.dense", "pooler.activation"]),
        ("roberta", get_bert_modules, ["pooler.dense", "pooler.activation"]),
        ("xlm-roberta", get_bert_modules, ["pooler.dense", "pooler.activation"]),
        # `compute_position_bias` reads this embedding.
        ("t5", get_t5_modules, ["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"]),
    ],
)
def test_extracts_every_leaf_module(get_model_directory, model_type, get_modules, expected_unused):
    model = load_model(resolve_model(get_model_directory(model_type)))
    extracted = collect_modules(get_modules(model))
    leaves = {name: module for name, module in model.named_modules() if not any(module.children())}
    # T5's `shared` embedding is tied to the encoder's.
    unused = [
        name for name, module in leaves.items() if module not in extracted and name != "shared"
    ]
    assert unused == expected_unused


def test_lora_update_equals_the_peft_forward_pass(get_model_directory):
    model = load_model(resolve_model(get_model_directory("bert")))
    enable_tuning(model, TunedParams(tuning="lora"))
    query, key, _ = get_bert_modules(model).layers[0].projections
    for weight in query.parameters():
        nn.init.normal_(weight)
    inputs = torch.randn(5, 16)
    assert not torch.allclose(query(inputs), get_base_layer(query)(inputs))
    for projection in (query, key):
        actual = add_lora_update(projection, inputs, get_base_layer(projection)(inputs))
        torch.testing.assert_close(actual, projection(inputs), atol=1e-4, rtol=1e-4)
