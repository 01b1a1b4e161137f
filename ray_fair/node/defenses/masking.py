"""Masking (Luo et al. 2024): exclude the most uncertain training nodes from the loss."""

import numpy as np

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import TRAIN, Dataset
from ray_fair.node.attacks.params import count_fraction
from ray_fair.node.defenses.protection import Protection
from ray_fair.node.task import split_nodes


def compute_protection(
    context: StageContext,
    *,
    data: StageOutput,
    uncertainty: StageOutput,
    eta: float,
    split: int | None,
) -> StageOutput:
    """Stage entry point: return a `Protection` that masks the fraction `eta` of the training nodes.

    Raises:
        RunError: If no training node would remain.
    """
    train_nodes = split_nodes(Dataset.from_arrays(data.arrays), split)[TRAIN]
    kept_count = count_fraction(1 - eta, len(train_nodes))
    if not kept_count:
        raise RunError(
            f"defense.eta: {eta} masks all {len(train_nodes)} training nodes. Decrease defense.eta."
        )
    ranked_nodes = train_nodes[
        np.argsort(uncertainty.arrays["uncertainty"][train_nodes], kind="stable")
    ]
    return Protection(masked=np.sort(ranked_nodes[kept_count:])).to_output()
