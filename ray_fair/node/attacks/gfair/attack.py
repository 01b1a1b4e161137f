"""G-FairAttack (Zhang et al. 2024): greedy edge flips that increase a surrogate's parity gap."""

import numpy as np

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import TEST, Dataset
from ray_fair.data.graph import to_undirected_edges
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.gfair.candidates import propose_pairs, sample_random_pairs
from ray_fair.node.attacks.gfair.flips import FlipEvaluator
from ray_fair.node.attacks.gfair.surrogate import fit_surrogate
from ray_fair.node.attacks.params import GFairParams
from ray_fair.node.attacks.surrogate import require_both_groups
from ray_fair.node.graph import compute_membership_mask
from ray_fair.node.task import Task, split_nodes

_PAIRS_PER_BLOCK = 2**14


def select_flips(
    evaluator: FlipEvaluator, params: GFairParams, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Greedily flip up to `params.budget` node pairs, which modifies `evaluator`.

    Returns:
        The best prefix of the flips, with shape (flips, 2), and its parity gap. That is the longest
        prefix with the maximum gap, among those whose loss change is within `params.tolerance`.
    """
    node_count, clean_loss = evaluator.node_count, evaluator.compute_loss()
    flipped_pairs, best_length, best_gap = np.empty((0, 2), np.int64), 0, evaluator.compute_gap()
    for _ in range(params.budget):
        if params.search == "full":
            all_pairs = np.stack(np.triu_indices(node_count, 1), 1)
            pairs = _exclude_flipped_pairs(all_pairs, flipped_pairs, node_count)
            sample_size = len(pairs)
        else:
            sample = _exclude_flipped_pairs(
                sample_random_pairs(node_count, rng), flipped_pairs, node_count
            )
            proposals = _exclude_flipped_pairs(
                propose_pairs(evaluator, rng), flipped_pairs, node_count
            )
            pairs, sample_size = np.concatenate([sample, proposals]), len(sample)
        if not len(pairs):
            break
        blocks = [
            evaluator.evaluate_flips(pairs[start : start + _PAIRS_PER_BLOCK])
            for start in range(0, len(pairs), _PAIRS_PER_BLOCK)
        ]
        gaps, losses = np.concatenate(blocks, 1)
        gains = gaps - evaluator.compute_gap()
        pair = pairs[_find_best_pair_index(gains, losses - clean_loss, sample_size)]
        evaluator.flip_pair(pair)
        flipped_pairs = np.concatenate([flipped_pairs, pair[None]])
        gap, tolerance = evaluator.compute_gap(), params.tolerance * clean_loss
        if gap >= best_gap and abs(evaluator.compute_loss() - clean_loss) <= tolerance:
            best_length, best_gap = len(flipped_pairs), gap
    return flipped_pairs[:best_length], best_gap


def _exclude_flipped_pairs(
    pairs: np.ndarray, flipped_pairs: np.ndarray, node_count: int
) -> np.ndarray:
    """Return the distinct `pairs` (u < v, sorted), without self-loops and `flipped_pairs`."""
    pairs = to_undirected_edges(pairs, node_count)
    return pairs[
        ~compute_membership_mask(pairs @ (node_count, 1), np.sort(flipped_pairs @ (node_count, 1)))
    ]


def _find_best_pair_index(gains: np.ndarray, loss_changes: np.ndarray, sample_size: int) -> int:
    """Return the index that maximizes gain − |coefficient · loss change|.

    The coefficient regresses `gains` on `loss_changes`, and is estimated from the first
    `sample_size` pairs. Ties are broken in favour of the smallest absolute loss change.
    """
    squared_norm = loss_changes[:sample_size] @ loss_changes[:sample_size]
    coefficient = (
        gains[:sample_size] @ loss_changes[:sample_size] / squared_norm if squared_norm else 0.0
    )
    scores = gains - np.abs(coefficient * loss_changes)
    return int(np.where(scores == scores.max(), np.abs(loss_changes), np.inf).argmin())


def compute_edit(
    context: StageContext,
    *,
    data: StageOutput,
    params: GFairParams,
    protocol: Protocol,
    split: int | None,
    seed: int,
) -> StageOutput:
    """Stage entry point: return the `Edit` that flips at most `params.budget` node pairs.

    Raises:
        RunError: If the test nodes lack a group, or the surrogate diverges.
    """
    dataset = Dataset.from_arrays(data.arrays)
    # The time is spent on random masks and sparse indexing, so this always runs on the CPU.
    task, test_nodes = (
        Task.from_dataset(dataset, split, Backend()),
        split_nodes(dataset, split)[TEST],
    )
    require_both_groups(task.graph.sensitive[test_nodes], "test")
    surrogate_seed = derive_seed(seed, "surrogate")
    weight, bias = fit_surrogate(
        task, params, protocol, surrogate_seed, context.create_part_context(0, is_last=False)
    )
    evaluator = FlipEvaluator(task.graph, weight, bias, task.train, test_nodes)
    pairs, _ = select_flips(evaluator, params, create_rng(seed, "candidates"))
    return task.graph.flips(pairs).to_output()
