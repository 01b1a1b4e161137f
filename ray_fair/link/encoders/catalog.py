"""The catalog of encoders: FairTAG, its two ablations and its baselines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Method, Scalar
from ray_fair.core.stages import Stage
from ray_fair.link.encoders import params
from ray_fair.link.encoders.stages import EncoderStageBuilder
from ray_fair.link.lm.resolution import TINY


@dataclass(frozen=True, kw_only=True)
class EncoderMethod(Method):
    """An encoder method. The versions of its stages are in `stages.STAGE_VERSIONS`."""

    build_last_stage: Callable[[EncoderStageBuilder], Stage] | None = None
    """Builds the stage that outputs the embeddings. If None, the dataset's features are used."""


def _get_default_precision(
    dataset: str, stats: DatasetStats, given: Mapping[str, Scalar]
) -> dict[str, Scalar]:
    """Return float32 as the default of `tiny`, because most CPUs only emulate bfloat16."""
    return {"precision": "float32"} if given.get("lm") == TINY else {}


ENCODERS = {
    "shallow": EncoderMethod(summary="Uses the dataset's own features, such as bags of words"),
    "vanilla": EncoderMethod(
        summary="Averages the token states of a pretrained language model, without tuning it",
        params=params.VanillaParams,
        build_last_stage=EncoderStageBuilder.build_vanilla,
        defaults=_get_default_precision,
    ),
    "simteg": EncoderMethod(
        summary="SimTeG tunes a language model to predict links. This model is FairTAG's oracle",
        params=params.SimtegParams,
        build_last_stage=EncoderStageBuilder.build_oracle,
        defaults=_get_default_precision,
    ),
    "glem": EncoderMethod(
        summary="GLEM tunes the oracle further on node pairs that a GCN has labeled",
        params=params.GlemParams,
        build_last_stage=EncoderStageBuilder.build_glem,
        defaults=_get_default_precision,
        is_reconstruction=True,
    ),
    "fairtag": EncoderMethod(
        summary="FairTAG distills a reference model with FSED, then tunes it with ANPO",
        params=params.FairtagParams,
        build_last_stage=lambda builder: builder.build_anpo(builder.build_reference()),
        defaults=_get_default_precision,
    ),
    "fairtag_no_anpo": EncoderMethod(
        summary="FairTAG without ANPO uses the embeddings of the reference model",
        params=params.FsedParams,
        build_last_stage=EncoderStageBuilder.build_reference,
        defaults=_get_default_precision,
    ),
    "fairtag_no_fsed": EncoderMethod(
        summary="FairTAG without FSED applies ANPO directly to the oracle",
        params=params.AnpoParams,
        build_last_stage=lambda builder: builder.build_anpo(builder.build_oracle()),
        defaults=_get_default_precision,
    ),
}
