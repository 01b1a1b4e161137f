"""The named datasets and their `dataset.*` parameters."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ray_fair.core.registry import Catalog, Method, Params
from ray_fair.data.tables.limits import MAX_DENSE_CELLS, MAX_FEATURES, MAX_GENERATED_EDGES


class DblpParams(Params):
    task: Literal["binary", "areas"] = "binary"
    """Database against the other research areas, as published, or all four areas."""


class SyntheticSocialParams(Params):
    nodes: int = Field(2000, ge=20, le=2_000_000)
    """The number of nodes."""
    features: int = Field(128, ge=1, le=MAX_FEATURES)
    """The number of features per node."""
    degree: float = Field(10.0, ge=1)
    """The mean number of neighbours."""
    labelled: float = Field(0.8, gt=0, le=1)
    """The fraction of nodes that have a label."""
    seed: int = Field(0, ge=0)
    """The seed of the generator. A run's seed does not change the graph."""

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if self.degree > self.nodes / 2:
            raise ValueError(f"dataset.degree is {self.degree:g}, over half of dataset.nodes.")
        if self.nodes * self.degree / 2 > MAX_GENERATED_EDGES:
            raise ValueError(
                f"dataset.nodes and dataset.degree give over {MAX_GENERATED_EDGES:,} edges, "
                "the limit. Lower one of them."
            )
        if self.nodes * self.features > MAX_DENSE_CELLS:
            raise ValueError(
                f"dataset.nodes × dataset.features is over {MAX_DENSE_CELLS:,}, the limit. "
                "Lower one of them."
            )
        return self


class SyntheticTextParams(Params):
    nodes: int = Field(400, ge=20, le=1_000_000)
    """The number of nodes."""
    seed: int = Field(0, ge=0)
    """The seed of the generator. A run's seed does not change the graph."""


DATASETS: Catalog = {
    "pokec_z": Method(
        summary="Slovak social network, 67,796 users: field of work by region",
        entry="ray_fair.data.datasets.pokec:read_pokec",
    ),
    "pokec_n": Method(
        summary="Slovak social network, 66,569 users: field of work by region",
        entry="ray_fair.data.datasets.pokec:read_pokec",
    ),
    "dblp": Method(
        summary="Co-authorship, 20,111 authors: research area by gender",
        params=DblpParams,
        entry="ray_fair.data.datasets.dblp:read_dblp",
    ),
    "german": Method(
        summary="Similarity graph of 1,000 bank clients: credit risk by gender",
        entry="ray_fair.data.datasets.tabular:read_german",
    ),
    "bail": Method(
        summary="Similarity graph of 18,876 released prisoners: recidivism by race",
        entry="ray_fair.data.datasets.tabular:read_bail",
    ),
    "nba": Method(
        summary="Twitter links of 403 basketball players: salary by nationality",
        entry="ray_fair.data.datasets.tabular:read_nba",
    ),
    "cora": Method(
        summary="Citations among 2,708 papers with text, in 7 topics",
        entry="ray_fair.data.datasets.citations:read_cora",
    ),
    "citeseer": Method(
        summary="Citations among 3,186 papers with text, in 6 topics",
        entry="ray_fair.data.datasets.citations:read_citeseer",
    ),
    "pubmed": Method(
        summary="Citations among 19,717 papers with text, in 3 topics",
        entry="ray_fair.data.datasets.citations:read_pubmed",
    ),
    "synthetic_social": Method(
        summary="Generated social graph of any size, with labels biased by group",
        params=SyntheticSocialParams,
        entry="ray_fair.data.datasets.synthetic:generate_social",
    ),
    "synthetic_text": Method(
        summary="Generated graph with short texts, two groups and a label",
        params=SyntheticTextParams,
        entry="ray_fair.data.datasets.synthetic:generate_text",
    ),
}
