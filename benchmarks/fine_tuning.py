"""FairTAG's language-model stages compared with a plain Transformers loop, on Cora.

A few steps of each kind are timed on the same batches and extrapolated to whole stages. The plain
loop also reads stored reference scores, so it never runs a second model. On a GPU, both compute in
bfloat16 and the `cpu` profile is skipped.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.cases import DECODER_CASES, list_workloads
from benchmarks.graphs import load_graph
from benchmarks.options import create_parser
from benchmarks.plain_timing import PlainTimer
from benchmarks.sweep_timing import SweepTimer
from benchmarks.timing import measure_seconds
from ray_fair.core.yaml_loader import read_yaml
from ray_fair.data.sources import load_dataset
from ray_fair.link.encoders import anpo, oracle
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.optimizer import FlatAdamW
from ray_fair.link.lm.trainer import accumulate_gradients
from ray_fair.pipelines import link_plan
from tests.harness import InMemoryRunner
from tests.oracles import text_lm

SPACE_DIRECTORY = Path(__file__).parents[1] / "search_spaces"
GRID = read_yaml(SPACE_DIRECTORY / "fairtag_grid.yaml")["space"]
CPU_PROFILE = read_yaml(SPACE_DIRECTORY / "shared/lm_cpu.yaml")
REFERENCE_MODEL_COUNT = len(GRID["encoder.gamma"])
TRIAL_COUNT = REFERENCE_MODEL_COUNT * len(GRID["encoder.beta"]) * len(GRID["encoder.lambda"])
SAMPLED_NODE_COUNT = 256
CPU_VALUES = {"encoder.precision": "float32", "encoder.micro_batch_tokens": 2048}


class FineTuningSeconds(NamedTuple):
    """Durations in seconds. Each array holds [plain loop, ray_fair]."""

    step: np.ndarray
    scoring: np.ndarray
    grid: np.ndarray


def time_training_step(
    predictor, reference, objective, compute_reference_loss, step_count, use_dropout
):
    """Return the mean seconds of a training step, as [plain loop, ray_fair]."""
    batches = np.random.default_rng(0).choice(
        len(objective.examples), (step_count, predictor.params.batch_size), replace=False
    )
    optimizer = FlatAdamW(predictor.get_parameters(), 1e-5, 99)
    reference_optimizer = text_lm.ReferenceOptimizer(reference, 1e-5, 99)
    predictor.set_dropout(use_dropout)
    reference.set_dropout(use_dropout)

    def run_reference_steps():
        for batch in batches:
            with predictor.encoder.autocast():
                logits = reference(objective.examples[batch])
            reference_optimizer.step(compute_reference_loss(logits.float(), batch))

    def run_ray_fair_steps():
        for step, batch in enumerate(batches):
            accumulate_gradients(predictor, objective, batch, step)
            optimizer.step()

    total_seconds = [measure_seconds(run_reference_steps), measure_seconds(run_ray_fair_steps)]
    return np.array(total_seconds) / step_count


@torch.no_grad()
def time_text_encoding(predictor, reference, batch_count):
    """Return the seconds per text without dropout, as [plain loop, ray_fair]."""
    predictor.set_dropout(False)
    reference.set_dropout(False)
    nodes = np.random.default_rng(0).permutation(len(predictor.sensitive))
    batch_size = predictor.params.batch_size
    batches = nodes[: 2 * batch_count * batch_size].reshape(-1, batch_size)
    with predictor.encoder.autocast():
        reference_seconds = measure_seconds(lambda: list(map(reference.embed_nodes, batches)))
    sample = nodes[:SAMPLED_NODE_COUNT]
    ray_fair_seconds = measure_seconds(lambda: predictor.encoder.embed_nodes(sample))
    return np.array([reference_seconds / batches.size, ray_fair_seconds / len(sample)])


def measure_fine_tuning(runner, values, step_count, decoder_epoch_seconds):
    """Time `step_count` steps of FairTAG with `values`, and extrapolate to `FineTuningSeconds`."""
    run = runner.plan({"encoder": "fairtag", **values})
    anpo_stage = run.parents["embeddings"]
    oracle_stage = anpo_stage.parents["reference"].parents["oracle"]
    preparation_seconds = np.array(
        [0, measure_seconds(lambda: oracle_stage.build_arguments(runner.get_output), warm_up=False)]
    )
    stage_arguments = oracle_stage.build_arguments(runner.get_output)
    epoch_count, _ = stage_arguments.pop("epochs"), stage_arguments.pop("lr")
    loading_seconds = measure_seconds(
        lambda: LinkPredictor(runner.context, "oracle", **stage_arguments), repeat_count=2
    )
    predictor = LinkPredictor(runner.context, "oracle", **stage_arguments)
    reference = text_lm.ReferenceLinkPredictor(
        stage_arguments["lm_source"], predictor.params, runner.dataset.texts
    )
    reference.copy_weights(predictor)
    pairs, node_count = predictor.pairs, len(predictor.sensitive)

    # Any scores give the same number of triples, and the same work for each.
    scores = np.random.default_rng(0).standard_normal(len(pairs.endpoints), dtype=np.float32)
    triples = anpo.find_triples(pairs, scores, predictor.sensitive)

    def compute_label_loss(logits, batch):
        return text_lm.compute_label_loss(logits[:, 0], pairs.is_linked[batch])

    def compute_anpo_loss(logits, batch):
        batch_triples = triples[batch]
        return text_lm.compute_anpo_loss(
            logits, scores[batch_triples], pairs.is_linked[batch_triples[:, 0]], 0.3, 10
        )

    label_step_seconds = time_training_step(
        predictor,
        reference,
        oracle.create_objective(predictor),
        compute_label_loss,
        step_count,
        True,
    )
    anpo_objective = anpo.create_objective(predictor, scores, 0.3, 10)
    anpo_step_seconds = time_training_step(
        predictor, reference, anpo_objective, compute_anpo_loss, step_count // 2, False
    )
    seconds_per_text = time_text_encoding(predictor, reference, step_count)
    embeddings = torch.ones(node_count, predictor.encoder.hidden_size, device=predictor.device)
    head_seconds = np.array(
        [0, measure_seconds(lambda: predictor.head.score_pairs(embeddings, pairs.endpoints))]
    )
    scoring_seconds = seconds_per_text * [2 * len(pairs.endpoints), node_count] + head_seconds
    validation_seconds = seconds_per_text * [
        2 * len(predictor.val.endpoints),
        len(predictor.val_nodes),
    ]

    batch_size = predictor.params.batch_size
    training_seconds = (
        epoch_count * math.ceil(len(pairs.endpoints) / batch_size) * label_step_seconds
        + scoring_seconds
        + [0, loading_seconds]
    )
    anpo_seconds = (
        anpo_stage.settings["epochs"] * math.ceil(len(triples) / batch_size) * anpo_step_seconds
    )
    anpo_seconds += (
        anpo_stage.settings["evals"] * validation_seconds
        + seconds_per_text * node_count
        + [0, loading_seconds]
    )
    grid_seconds = (
        preparation_seconds
        + (training_seconds + epoch_count * validation_seconds) * [TRIAL_COUNT, 1]
        + training_seconds * [TRIAL_COUNT, REFERENCE_MODEL_COUNT]
        + (anpo_seconds + run.settings["params"].epochs * decoder_epoch_seconds) * TRIAL_COUNT
    )
    return FineTuningSeconds(label_step_seconds, scoring_seconds, grid_seconds)


def time_decoder_epoch(device):
    """Return the seconds of an epoch of the GCN decoder on embeddings: plain, and ray_fair's."""
    runner = InMemoryRunner(load_graph("cora_embedded"), link_plan, device=device)
    (workload,) = list_workloads(runner, DECODER_CASES["gcn_decoder"])
    epoch_count = workload.step_counts["decoder.epochs"]
    timings = (
        PlainTimer(runner, seed_count=1, min_seconds=0.5).measure(workload.values, epoch_count),
        SweepTimer(runner, workload, seed_count=1).measure(4),
    )
    return np.array([timing.seconds_per_run for timing in timings]) / epoch_count


def print_comparison(description, reference_seconds, ray_fair_seconds):
    """Print one row of a Markdown table, which ends with the speed-up."""
    duration_cells = f"{reference_seconds:.4g} s | {ray_fair_seconds:.4g} s"
    speed_up = reference_seconds / ray_fair_seconds
    print(f"| {description} | {duration_cells} | {speed_up:,.1f}× |", flush=True)


def main():
    parser = create_parser(__doc__)
    parser.add_argument(
        "--lm", default=CPU_PROFILE["encoder.lm"], help="the model whose layers are all fine-tuned"
    )
    arguments = parser.parse_args()
    device, is_cpu = arguments.device, arguments.device == "cpu"
    runner = InMemoryRunner(load_dataset("cora", text=True), link_plan, "cora", device)
    decoder_epoch_seconds = time_decoder_epoch(device)

    step_count, settings = (2, CPU_VALUES) if is_cpu else (10, {})
    full_values = {"encoder.lm": arguments.lm, **settings}
    full_timing = measure_fine_tuning(runner, full_values, step_count, decoder_epoch_seconds)
    print_comparison(
        f"a training step, all layers, full-length texts (mean of {step_count})", *full_timing.step
    )
    print_comparison(
        f"scoring all training pairs (scaled from {SAMPLED_NODE_COUNT} texts)", *full_timing.scoring
    )
    print_comparison("`fairtag_grid`, one seed, all layers (scaled from steps)", *full_timing.grid)
    if is_cpu:
        cpu_timing = measure_fine_tuning(runner, CPU_PROFILE, 4, decoder_epoch_seconds)
        print_comparison(
            "`fairtag_grid --profile cpu`, one seed (scaled from steps)", *cpu_timing.grid
        )


if __name__ == "__main__":
    main()
