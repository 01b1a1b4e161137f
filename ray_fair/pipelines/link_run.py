"""The entry point of link runs: train decoders on frozen embeddings, then evaluate each run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ray_fair.core.errors import RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.stages import RunOutput, StageContext, StageOutput
from ray_fair.core.utility import GAIN, MIN_GAIN, compute_min_gain, get_gain, is_collapsed
from ray_fair.data.dataset import Dataset
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.scoring import DecoderResult, HeldOutLogits
from ray_fair.link.decoders.training import DecoderRun, DecoderTraining, create_decoder
from ray_fair.link.lm.head import LinkHead
from ray_fair.link.splits import LinkSplit, get_link_split
from ray_fair.metrics.link import (
    compute_embedding_distances,
    compute_link_auc,
    compute_link_metrics,
    select_threshold,
)
from ray_fair.nn.backend import Backend
from ray_fair.nn.sparse import map_distinct
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.decoder import train_user_decoder


def train_pack(context: StageContext, pack: Sequence[Mapping[str, Any]]) -> list[RunOutput]:
    """Train the decoders of `pack` as one batch, then evaluate each run."""
    data, decoder, protocol = (pack[0][name] for name in ("data", "decoder", "protocol"))
    sensitive, backend = data.arrays["sensitive"], Backend(context.device)
    encoder_outputs = [arguments["embeddings"] for arguments in pack]
    features = map_distinct(get_embeddings, encoder_outputs)
    splits = {seed: get_link_split(data, seed) for seed in {run["split_seed"] for run in pack}}
    runs = [
        DecoderRun(matrix, splits[arguments["split_seed"]], arguments["params"], arguments["seed"])
        for matrix, arguments in zip(features, pack, strict=True)
    ]
    results: Sequence[DecoderResult | RunError]
    if isinstance(decoder, MethodCall):
        results = [train_user_decoder(decoder, run, sensitive, protocol, backend) for run in runs]
    elif DECODERS[decoder].entry:
        module = create_decoder(decoder, runs, backend)
        results = DecoderTraining(module, runs, sensitive, protocol, backend).fit(context)
    else:
        results = [
            _score_with_head(*pair, backend) for pair in zip(encoder_outputs, runs, strict=True)
        ]

    run_outputs = []
    all_distances = map_distinct(
        lambda matrix: compute_embedding_distances(matrix, sensitive), features
    )
    for result, run, encoder_output, (distances, distance_notes) in zip(
        results, runs, encoder_outputs, all_distances, strict=True
    ):
        if isinstance(result, RunError):
            run_outputs.append(RunOutput(error=str(result)))
            continue
        metrics, notes = evaluate_result(result, run.split, sensitive, protocol)
        metrics |= _compute_gain_metrics(metrics, run.split.val.is_linked)
        run_output = RunOutput(
            metrics=metrics
            | distances
            | run.split.draw_pair_set(protocol, run.seed).count_pair_types(sensitive),
            curves=result.curves,
            notes=notes | distance_notes | _get_encoder_notes(encoder_output.metrics),
            collapsed=is_collapsed(metrics),
        )
        run_outputs.append(run_output)
    return run_outputs


def get_embeddings(output: StageOutput) -> np.ndarray | sparse.csr_array:
    """Return the (nodes, channels) output of an encoder; for `shallow`, the dataset's features."""
    if "embeddings" in output.arrays:
        return output.arrays["embeddings"]
    return Dataset.from_arrays(output.arrays).features


def _score_with_head(embeddings: StageOutput, run: DecoderRun, backend: Backend) -> DecoderResult:
    head = LinkHead.from_arrays(embeddings.arrays).to(backend.device)
    rows = backend.to_tensor(run.features)
    logits = HeldOutLogits(
        head.score_pairs(rows, run.split.val.endpoints),
        head.score_pairs(rows, run.split.test.endpoints),
    )
    return DecoderResult(best=logits, last=logits)


def evaluate_result(
    result: DecoderResult, split: LinkSplit, sensitive: np.ndarray, protocol: Protocol
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the validation and test metrics of `result`, and notes on those that are undefined.

    The `paper` protocol takes only the AUC from the selected epoch and all other metrics from the
    last one, and selects the threshold on the test pairs.
    """
    logits = result.best if protocol == "strict" else result.last
    threshold_split = "val" if protocol == "strict" else "test"
    threshold = select_threshold(
        getattr(logits, threshold_split), getattr(split, threshold_split).is_linked, protocol
    )
    metrics: dict[str, float] = {}
    notes: dict[str, str] = {}
    for split_name, pairs in (("val", split.val), ("test", split.test)):
        groups = sensitive[pairs.endpoints]
        values, reasons = compute_link_metrics(
            getattr(logits, split_name), pairs.is_linked, groups, threshold, protocol
        )
        values["auc"] = compute_link_auc(getattr(result.best, split_name), pairs.is_linked)
        metrics |= {f"{split_name}_{name}": value for name, value in values.items()}
        notes |= {f"{split_name}_{name}": reason for name, reason in reasons.items()}
    return metrics, notes


def _compute_gain_metrics(metrics: Mapping[str, float], is_linked: np.ndarray) -> dict[str, float]:
    positive_rate, class_counts = metrics["val_positive_rate"], np.bincount(is_linked, minlength=2)
    min_gain = compute_min_gain(class_counts, [1 - positive_rate, positive_rate])
    return {GAIN: get_gain(metrics), MIN_GAIN: float(min_gain)}


def _get_encoder_notes(metrics: Mapping[str, float]) -> dict[str, str]:
    notes = {}
    if metrics.get("oracle_collapsed"):
        notes["oracle"] = "the oracle collapsed: its validation AUC is near chance"
    if metrics.get("triples") == 0:
        notes["anpo"] = "ANPO changed nothing: no node has both an intra and an inter pair"
    elif metrics.get("chosen_step") == 0:
        notes["anpo"] = "ANPO changed nothing: no checkpoint was fairer and about as accurate"
    return notes
