import pytest
import torch

from ray_fair.link.lm.dropout import apply_dropout
from ray_fair.nn.random import fork_seeded_rng

CPU = torch.device("cpu")


def test_dropout_rate_mean_and_seeding():
    ones = torch.ones(999, 201)
    with fork_seeded_rng(1, CPU):
        first, second = apply_dropout(ones, 0.2), apply_dropout(ones, 0.2)
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.04, abs=0.002)
    with fork_seeded_rng(1, CPU):
        assert torch.equal(apply_dropout(ones, 0.2), first)
