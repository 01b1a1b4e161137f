"""Plans node classification with an encoder's embeddings as the node features."""

from dataclasses import replace

from ray_fair.core.configuration import Configuration
from ray_fair.core.registry import Catalog
from ray_fair.core.stages import Stage, TrainingStage
from ray_fair.link.encoders.catalog import ENCODERS
from ray_fair.pipelines import node_plan
from ray_fair.pipelines.link_plan import get_embedded_stats, plan_embeddings

CATALOGS: dict[str, Catalog] = {"encoder": ENCODERS, **node_plan.CATALOGS}
DEFAULT_CHOICES = node_plan.DEFAULT_CHOICES
canonicalize_point = node_plan.canonicalize_point


def plan_run(configuration: Configuration, seed: int) -> TrainingStage:
    """Return the training stage of one run, whose data stage holds the encoder's embeddings.

    Raises:
        InputError: As `plan_embeddings` and `node_plan.plan_run` do.
    """
    choices = {key: configuration.choices[key] for key in node_plan.CATALOGS}
    node_configuration = replace(configuration, choices=choices)
    embeddings = plan_embeddings(configuration, seed)
    if embeddings is configuration.data:
        return node_plan.plan_run(node_configuration, seed)
    data = Stage(
        name="embedded_data",
        entry="ray_fair.pipelines.embedded:replace_features",
        version=1,
        parents={"data": configuration.data, "embeddings": embeddings},
    )
    stats = get_embedded_stats(configuration.dataset_stats, embeddings)
    return node_plan.plan_run(replace(node_configuration, data=data, dataset_stats=stats), seed)


def get_embeddings_stage(training: TrainingStage) -> Stage:
    """Return the stage that computes the embeddings of the node run `training`."""
    data = training.parents["data"]
    return data.parents.get("embeddings", data)
