from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.stages import list_ancestors
from ray_fair.data.sources import load_dataset
from ray_fair.pipelines import link_plan, transfer_plan
from tests.harness import InMemoryRunner
from tests.node.factories import make_node_runner, make_quick_values

TINY_LM = {"encoder.lm": "tiny"}
FINE_TUNING_VALUES = {**TINY_LM, "encoder.epochs": 1, "encoder.batch_size": 256, "encoder.lr": 5e-3}


@cache
def load_text_dataset():
    return load_dataset("synthetic_text", text=True, nodes=120)


def test_every_stage_reads_the_embeddings_as_features():
    runner, values = (
        InMemoryRunner(load_text_dataset(), transfer_plan),
        make_quick_values(attack="nifa", defense="both"),
    )
    run = runner.plan({**values, "encoder": "vanilla", **TINY_LM})
    embeddings = runner.get_output(transfer_plan.get_embeddings_stage(run)).arrays["embeddings"]
    expected = make_node_runner(replace(load_text_dataset(), features=embeddings)).run(values)
    np.testing.assert_equal(vars(runner.train([run])[0]), vars(expected))

    injected = runner.get_output(run.parents["attack"]).arrays["features"]
    assert ((embeddings.min(0) <= injected) & (injected <= embeddings.max(0))).all()


@pytest.mark.parametrize("encoder", [name for name in transfer_plan.ENCODERS if name != "shallow"])
@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_embeddings_equal_those_of_the_link_run(encoder, protocol):
    values = {"encoder": encoder, "protocol": protocol, **TINY_LM}
    node_run = InMemoryRunner(load_text_dataset(), transfer_plan).plan(values, 2)
    link_embeddings = (
        InMemoryRunner(load_text_dataset(), link_plan).plan(values, 2).parents["embeddings"]
    )
    assert transfer_plan.get_embeddings_stage(node_run).key == link_embeddings.key
    assert link_embeddings.hints["lm_source"] in [
        stage.hints.get("lm_source") for stage in list_ancestors([node_run])
    ]


@pytest.mark.parametrize(
    "values",
    [
        {"encoder": "fairtag", "encoder.anpo_evals": 1},
        {"encoder": "glem", "encoder.teacher_epochs": 2},
    ],
    ids=lambda values: values["encoder"],
)
def test_node_labels_do_not_affect_the_language_model(values):
    def compute_embeddings(dataset):
        runner = InMemoryRunner(dataset, transfer_plan)
        return runner.get_output(runner.plan(values | FINE_TUNING_VALUES).parents["data"]).arrays[
            "features"
        ]

    shuffled = np.random.default_rng(0).permutation(load_text_dataset().labels)
    assert (
        compute_embeddings(load_text_dataset())
        == compute_embeddings(replace(load_text_dataset(), labels=shuffled))
    ).all()


def test_shallow_encoder_equals_no_encoder():
    values = {"model": "mlp", "attack": "nifa"}
    run = InMemoryRunner(load_text_dataset(), transfer_plan).plan({**values, "encoder": "shallow"})
    assert run.key == make_node_runner(load_text_dataset()).plan(values).key
    assert transfer_plan.get_embeddings_stage(run).name == "data"


def test_dataset_with_texts_needs_no_features():
    runner = InMemoryRunner(
        replace(load_text_dataset(), features=np.empty((120, 0), np.float32)), transfer_plan
    )
    assert (
        runner.run({**make_quick_values(model="fairvgnn"), "encoder": "vanilla", **TINY_LM}).error
        is None
    )


@pytest.mark.parametrize("values", [{"encoder": "shallow"}, {"encoder": "vanilla", **TINY_LM}])
def test_rejects_dataset_whose_label_is_the_group(values):
    with pytest.raises(InputError, match="in cora the label is the sensitive attribute"):
        InMemoryRunner(load_text_dataset(), transfer_plan, name="cora").plan(values)
