"""The stage that replaces a dataset's features with an encoder's embeddings."""

from dataclasses import replace

from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import Dataset
from ray_fair.pipelines.link_run import get_embeddings


def replace_features(
    context: StageContext, *, data: StageOutput, embeddings: StageOutput
) -> StageOutput:
    """Stage entry point: return the dataset `data` with `embeddings` as features and no texts."""
    dataset = Dataset.from_arrays(data.arrays)
    return StageOutput(
        replace(dataset, features=get_embeddings(embeddings), texts=None).to_arrays()
    )
