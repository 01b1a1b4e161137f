import numpy as np
import pytest

from ray_fair.link.decoders.edge_sampling import create_edge_sampler
from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.link.splits import add_reverse_edges
from ray_fair.nn.backend import Backend
from ray_fair.nn.module import stack_modules
from ray_fair.nn.random import RunGenerators
from tests.link.decoders.factories import (
    GRAPH_DECODERS,
    NODE_COUNT,
    create_run,
    create_split,
    fit_runs,
    get_pairs,
)
from tests.link.factories import (
    make_text_graph,
)


def draw_samples(epoch_count, sensitive=None, **values):
    """Return each epoch's messages without self-loops, and its positives with repeats."""
    run, backend = create_run("gcn", **values), Backend()
    sensitive = make_text_graph().sensitive if sensitive is None else sensitive
    graph = TrainingGraph([run.split], [run.features], sensitive, backend)
    sampler = create_edge_sampler(run.params, len(run.split.train_edges))
    sampler, samples = stack_modules([sampler], RunGenerators([0], backend)), []
    for _ in range(epoch_count):
        masked, weights = sampler(graph)
        messages = get_pairs(graph.edges)[masked.mask.numpy()]
        is_loop = messages[:, 0] == messages[:, 1]
        assert is_loop.sum() == NODE_COUNT
        positives = get_pairs(graph.undirected_edges).repeat(weights[0].long().numpy(), 0)
        samples.append((messages[~is_loop], np.sort(positives)))
    return samples


def sort_pairs(pairs):
    return sorted(map(tuple, pairs.tolist()))


def is_inter_group(pairs):
    return np.not_equal(*make_text_graph().sensitive[pairs.T])


def test_fairdrop_with_max_delta_keeps_only_inter_group_edges():
    edges = create_split(1).train_edges
    ((messages, positives),) = draw_samples(1, edges="fairdrop", delta=0.5)
    expected = add_reverse_edges(edges[is_inter_group(edges)])
    assert sort_pairs(messages) == sort_pairs(expected)
    assert sort_pairs(positives) == sort_pairs(np.sort(expected))


def test_fairdrop_redraws_each_direction_at_epochs_1_10_20():
    samples, edges = draw_samples(800, edges="fairdrop"), create_split(1).train_edges
    messages = [None, *(sample[0] for sample in samples)]
    redraw_epochs = [
        epoch for epoch in range(1, 801) if not np.array_equal(messages[epoch], messages[epoch - 1])
    ]
    assert redraw_epochs == [1, *range(10, 801, 10)]
    kept = np.concatenate([is_inter_group(messages[epoch]) for epoch in redraw_epochs])
    keep_rates = np.bincount(kept) / np.bincount(is_inter_group(edges)) / (2 * len(redraw_epochs))
    assert keep_rates == pytest.approx([0.34, 0.66], abs=0.01)
    assert sort_pairs(samples[0][1]) == sort_pairs(np.sort(messages[1]))
    assert set(np.unique(samples[0][1], axis=0, return_counts=True)[1]) == {1, 2}
    ((unbiased, _),) = draw_samples(1, np.full(NODE_COUNT, -1), edges="fairdrop", delta=0.5)
    assert len(unbiased) / (2 * len(edges)) == pytest.approx(0.5, abs=0.04)


def test_dropedge_drops_both_directions_each_epoch_and_keeps_every_positive():
    edges = create_split(1).train_edges
    samples = draw_samples(40, edges="dropedge", edge_dropout=0.3)
    assert len({messages.tobytes() for messages, _ in samples}) == 40
    keep_rate = np.mean([len(messages) for messages, _ in samples]) / (2 * len(edges))
    assert keep_rate == pytest.approx(0.7, abs=0.01)
    for messages, positives in samples:
        assert sort_pairs(messages) == sort_pairs(messages[:, ::-1])
        assert set(sort_pairs(np.sort(messages))) <= set(sort_pairs(edges))
        assert sort_pairs(positives) == sort_pairs(edges.repeat(2, 0))


@pytest.mark.parametrize("name", GRAPH_DECODERS)
@pytest.mark.parametrize("group", [0, -1])
def test_fairdrop_with_max_delta_trains_with_one_or_no_group(name, group):
    run = create_run(name, edges="fairdrop", delta=0.5)
    (result,) = fit_runs(name, [run], sensitive=np.full(NODE_COUNT, group))
    assert np.isfinite(result.best.test).all()
