import subprocess
import sys
from pathlib import Path

import pytest

from ray_fair.core.errors import InputError
from ray_fair.pipelines import link_plan
from tests.link.factories import (
    ENCODERS,
    FAIRTAG,
    GLEM,
    SIMTEG,
    TOP_LORA,
    get_encoder_stage,
    make_runner,
    make_text_graph,
)

ROOT = Path(__file__).parents[2]


def test_baselines_and_ablations_share_fairtag_stages(runner):
    stages = {name: get_encoder_stage(runner, values) for name, values in ENCODERS.items()}
    reference = stages["fairtag"].parents["reference"]
    assert reference.key == stages["fairtag_no_anpo"].key
    assert reference.parents["oracle"].key == stages["simteg"].key
    assert stages["fairtag_no_fsed"].parents["reference"].key == stages["simteg"].key
    assert stages["glem"].parents["start"].key == stages["simteg"].key
    assert [name for name, stage in stages.items() if stage.keeps_weights] == [
        "simteg",
        "glem",
        "fairtag_no_anpo",
    ]


def test_key_covers_every_parameter_except_checkpointing(runner, get_model_directory):
    changed_values = {
        **{
            "lm": get_model_directory("bert"),
            "max_length": 8,
            "precision": "bfloat16",
            "tuning": "lora",
        },
        **{"train_layers": 1, "batch_size": 3, "micro_batch_tokens": 9, "lr": 0.1, "epochs": 9},
        **{"gamma": 0.9, "beta": 0.9, "lambda": 9, "anpo_lr": 0.1, "anpo_epochs": 9},
        **{"anpo_evals": 9, "gradient_checkpointing": True},
    }
    assert len(changed_values) == len(link_plan.CATALOGS["encoder"]["fairtag"].params.model_fields)
    base = FAIRTAG | {"encoder.precision": "float32"}
    keys = {
        name: runner.plan(base | {f"encoder.{name}": value}).key
        for name, value in changed_values.items()
    }
    assert keys.pop("gradient_checkpointing") == runner.plan(base).key
    assert len({*keys.values(), runner.plan(base).key}) == len(keys) + 1


def test_glem_key_covers_its_parameters_and_shares_the_first_teacher(runner):
    changed_values = {"alpha": 0.1, "pool": 1.0, "rounds": 2, "glem_lr": 0.1, "teacher_epochs": 3}
    stages = {
        name: get_encoder_stage(runner, GLEM | {f"encoder.{name}": value})
        for name, value in changed_values.items()
    }
    base = get_encoder_stage(runner, GLEM)
    assert len({base.key, *(stage.key for stage in stages.values())}) == len(changed_values) + 1
    assert stages["rounds"].parents["start"].key == base.key
    for name in ("alpha", "glem_lr"):
        assert stages[name].parents["teacher"].key == base.parents["teacher"].key


def test_stage_sharing_across_seeds_follows_protocol(runner):
    def plan_two_seeds(overrides):
        return [get_encoder_stage(runner, SIMTEG | TOP_LORA | overrides, seed) for seed in (1, 2)]

    first, second = plan_two_seeds({})
    assert first.key != second.key
    assert first.parents["frozen_layers"].key == second.parents["frozen_layers"].key
    assert len({stage.key for stage in plan_two_seeds({"protocol": "paper"})}) == 1
    assert [runner.plan({"split_seed": split_seed}, 5).split for split_seed in (None, 0, 2)] == [
        5,
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"decoder": "head"}, "needs a trained link head"),
        (ENCODERS["vanilla"] | {"decoder": "head"}, "needs a trained link head"),
        (ENCODERS["vanilla"] | {"encoder.lr": 0.1}, "not a parameter of vanilla"),
        (SIMTEG | {"encoder.gamma": 0.1}, "not a parameter of simteg"),
        (SIMTEG | {"encoder.train_layers": 3}, "encoder.train_layers: 3"),
        (SIMTEG | {"encoder.max_length": 513}, "encoder.max_length: 513"),
        (FAIRTAG | {"encoder.lambda": -1}, "encoder.lambda: -1"),
        ({"decoder": "gat", "decoder.hidden": 10}, "multiple of decoder.heads"),
        ({"decoder": "fairgt", "decoder.hidden": 9}, "multiple of decoder.heads"),
        ({"decoder": "fairgt", "decoder.edges": "dropedge"}, "Use all or fairdrop"),
        ({"decoder": "gfame", "decoder.experts": 1}, "at most decoder.experts"),
        ({"decoder.delta": 0.6}, "decoder.delta: 0.6"),
    ],
)
def test_rejects_invalid_settings(runner, values, message):
    with pytest.raises(InputError, match=message):
        runner.plan(values)


@pytest.mark.parametrize("decoder", ["gcn", "gat", "fairgt", "gfame"])
def test_pack_key_covers_shapes_and_step_counts(runner, decoder):
    def get_pack_key(values, seed=1):
        return runner.plan({"decoder": decoder, "decoder.edges": "fairdrop"} | values, seed).pack

    per_run = [{"decoder.lr": 0.1}, {"decoder.weight_decay": 0.1}, {"decoder.delta": 0.3}]
    per_run += [{"decoder.selection": "last"}, {"split_seed": 7}]
    assert {get_pack_key(values, 2) for values in per_run} == {get_pack_key({})}
    assert get_pack_key(SIMTEG, 2) == get_pack_key(ENCODERS["vanilla"])
    shared = [{"decoder.hidden": 8}, {"decoder.layers": 3}, {"decoder.epochs": 3}, SIMTEG]
    shared += [{"decoder.dropout": 0.1}, {"decoder.edges": "all"}, {"protocol": "paper"}, {}]
    assert len(set(map(get_pack_key, shared))) == len(shared)


def test_gfame_pack_key_ignores_loss_weights_except_zero_embedding_weight(runner):
    def get_pack_key(name, weight):
        return runner.plan({"decoder": "gfame", f"decoder.{name}_diversity": weight}).pack

    assert (
        get_pack_key("embedding", 0.5) == get_pack_key("layer", 0.0) == get_pack_key("expert", 0.0)
    )
    assert get_pack_key("embedding", 0.5) != get_pack_key("embedding", 0.0)


def test_width_determines_cpu_pack_size_and_gpu_memory(runner):
    small, large = (runner.plan({"decoder.hidden": width}) for width in (16, 4096))
    assert (small.pack_size, large.pack_size) == (10, 1)
    assert 0 < small.cost.device_memory < large.cost.device_memory


def test_rejects_an_unsuitable_dataset():
    graph = make_text_graph()
    for change, values, message in [
        ({"texts": None}, SIMTEG, "reads texts"),
        ({"edges": graph.edges[:9]}, {}, "at least 10 edges"),
        ({"features": graph.features[:, :0]}, {}, "reads features"),
    ]:
        with pytest.raises(InputError, match=message):
            make_runner(**change).plan(values)


def test_planning_imports_no_torch_transformers_scipy_or_pandas():
    code = (
        "import sys, ray_fair.pipelines.link_plan;"
        "assert not {'torch', 'transformers', 'scipy', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
