"""Plans link prediction: an encoder's stages, then a decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ray_fair.core.configuration import Configuration
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError
from ray_fair.core.registry import Catalog, Scalar
from ray_fair.core.stages import Stage, TrainingStage, compute_digest
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.costs import estimate_device_memory, get_cpu_pack_size
from ray_fair.link.decoders.params import TrainingParams
from ray_fair.link.encoders.catalog import ENCODERS
from ray_fair.link.encoders.stages import EncoderStageBuilder
from ray_fair.link.lm.preflight import prepare_models

CATALOGS: dict[str, Catalog] = {"encoder": ENCODERS, "decoder": DECODERS}
DEFAULT_CHOICES = {"encoder": "shallow", "decoder": "gcn"}

# Increment `VERSION`, which is part of every link run's key, when a link metric changes.
VERSION = 1

_PAPER_LM_SEED = 1
_MIN_EDGE_COUNT = 10


def canonicalize_point(point: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return a copy of `point`: distinct link configurations never describe the same run."""
    return dict(point)


def plan_run(configuration: Configuration, seed: int) -> TrainingStage:
    """Return the training stage of one run, with the encoder's stages as its ancestors.

    Raises:
        InputError: If the graph is too sparse or too dense, the encoder's input is missing, or the
            decoder requires a link head that the encoder does not train.
    """
    _validate_edge_count(configuration)
    encoder, decoder = (configuration.choices[key] for key in CATALOGS)
    embeddings = plan_embeddings(configuration, seed)
    if not decoder.method.entry and not embeddings.fine_tunes:
        raise InputError(
            f"decoder: {decoder.name} needs a trained link head, and encoder {encoder.name} has "
            "none. Use gcn or gat, or a tuned encoder such as simteg."
        )
    split_seed = _get_split_seed(configuration, seed)
    decoder_spec, params = decoder.get_worker_arguments(configuration.dataset_stats)
    stats = get_embedded_stats(configuration.dataset_stats, embeddings)
    settings = {
        "decoder": decoder_spec,
        "params": params,
        "protocol": configuration.protocol,
        "split_seed": split_seed,
        "seed": seed,
    }
    if decoder.method.bind:
        # A user-defined decoder is not batched, so each run has its own pack.
        pack_key = compute_digest([settings, configuration.data.key, embeddings.key])
    else:
        shared_params = params.get_shared_values() if isinstance(params, TrainingParams) else {}
        pack_key = compute_digest(
            [
                decoder_spec,
                shared_params,
                configuration.data.key,
                repr(stats),
                configuration.protocol,
            ]
        )
    cost = decoder.method.cost_model.estimate_cost(params, stats)
    return TrainingStage(
        name="link_prediction",
        entry="ray_fair.pipelines.link_run:train_pack",
        version=f"{VERSION}.{encoder.method.version}.{decoder.method.version}",
        settings=settings,
        parents={"data": configuration.data, "embeddings": embeddings},
        cost=replace(cost, device_memory=estimate_device_memory(params, stats)),
        split=split_seed,
        pack=pack_key,
        pack_size=get_cpu_pack_size(params, stats),
        pack_order=compute_digest([embeddings.key, split_seed]),
    )


def plan_embeddings(configuration: Configuration, seed: int) -> Stage:
    """Return the stage that computes the embeddings. For `shallow`, this is the data stage.

    Raises:
        InputError: If `shallow` has no features, or the graph is unsuitable for fine-tuning.
    """
    build_last_stage = configuration.choices["encoder"].method.build_last_stage
    if build_last_stage is None:
        if not configuration.dataset_stats.features:
            raise InputError(
                f"encoder: shallow reads features, and dataset {configuration.dataset} has none. "
                "Use an encoder that reads texts, such as vanilla."
            )
        return configuration.data
    # The authors tuned their language models once and reused them on every other split.
    lm_seed = _PAPER_LM_SEED if configuration.protocol == "paper" else seed
    stage = build_last_stage(
        EncoderStageBuilder(configuration, _get_split_seed(configuration, lm_seed), lm_seed)
    )
    if stage.fine_tunes:
        _validate_edge_count(configuration)
    return stage


def get_embedded_stats(stats: DatasetStats, embeddings: Stage) -> DatasetStats:
    """Return the dataset statistics `stats`, with the output of `embeddings` as the features."""
    if not embeddings.reads_language_model:
        return stats
    return replace(stats, features=embeddings.hints["lm_source"].hidden_size, nonzero_features=None)


def prefetch_language_models(stages: Iterable[Stage]) -> None:
    """Download and check the pretrained language models that `stages` read."""
    prepare_models(stages)


def _get_split_seed(configuration: Configuration, seed: int) -> int:
    return seed if configuration.split_seed is None else configuration.split_seed


def _validate_edge_count(configuration: Configuration) -> None:
    node_count, edge_count = configuration.dataset_stats.nodes, configuration.dataset_stats.edges
    if edge_count < _MIN_EDGE_COUNT or 2 * edge_count > node_count * (node_count - 1) // 2:
        raise InputError(
            f"dataset: {configuration.dataset} has {edge_count} edges among {node_count} nodes. "
            f"Link prediction needs at least {_MIN_EDGE_COUNT} edges, and at least as many "
            "non-edges as edges."
        )
