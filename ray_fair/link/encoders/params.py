"""The parameters of the encoders. Each class adds the parameters of one more stage."""

from pydantic import Field

from ray_fair.link.lm.params import InferenceParams, TunedParams


class VanillaParams(InferenceParams):
    lm: str = Field("sentence-transformers/all-roberta-large-v1", min_length=1)
    """The language model is a Hugging Face name, a directory, or `tiny`, an untrained demo."""


class SimtegParams(TunedParams, VanillaParams):
    lr: float = Field(1e-4, gt=0)
    """The oracle and the reference model start at this learning rate, which decays to 0."""
    epochs: int = Field(5, ge=1)
    """The oracle and the reference model make this many passes over the training pairs."""
    gradient_checkpointing: bool = False
    """If true, activations are recomputed to save memory. The results do not change."""


class GlemParams(SimtegParams):
    alpha: float = Field(0.5, ge=0, le=1)
    """Pseudo-labeled pairs have this weight in the loss, and labeled pairs have 1 − alpha."""
    pool: float = Field(0.5, gt=0, le=10)
    """GLEM draws this many pseudo-labeled pairs for each labeled pair."""
    rounds: int = Field(1, ge=1, le=20)
    """GLEM runs this many rounds. Each trains a GCN, then tunes the language model for an epoch."""
    glem_lr: float | None = Field(None, gt=0)
    """Each round starts at this learning rate. With null, it uses `encoder.lr`."""
    teacher_epochs: int = Field(500, ge=1)
    """The teacher GCN trains for this many epochs, with the `gcn` decoder's other defaults."""


class FsedParams(SimtegParams):
    gamma: float = Field(0.3, ge=0, le=1)
    """In FSED, the pair with the lowest oracle error keeps its label with this probability."""


class AnpoParams(SimtegParams):
    beta: float = Field(0.3, gt=0)
    """ANPO's loss multiplies the log-probability ratios by this factor."""
    lambda_: float = Field(10.0, ge=0, alias="lambda")
    """ANPO applies this penalty when the score of a preferred pair moves away from its label."""
    anpo_lr: float | None = Field(None, gt=0)
    """ANPO starts at this learning rate. With null, it uses `encoder.lr`."""
    anpo_epochs: int | None = Field(None, ge=1)
    """ANPO makes this many passes over its triples. With null, it uses `encoder.epochs`."""
    anpo_evals: int = Field(10, ge=1)
    """ANPO validates this many evenly spaced checkpoints and selects one of them."""


class FairtagParams(AnpoParams, FsedParams):
    pass
