"""The statistics of a dataset that planning uses without loading it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetStats:
    """A dataset's counts. No field depends on label values, so none can leak a held-out label."""

    nodes: int
    edges: int
    features: int
    classes: int
    group_sizes: tuple[int, ...]
    labelled: int
    labelled_per_group: tuple[int, ...]
    has_split: bool
    has_text: bool
    tokens: int
    """The approximate number of words in all texts, for time estimates."""
    nonzero_features: int | None = None
    """The number of nonzero feature values if they are stored as sparse, for time estimates."""
