import pytest
import torch

from ray_fair.metrics.ranking import compute_auc


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_the_fraction_of_concordant_pairs(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(6, (4, 30), generator=generator).float()
    scores[0, :3] = torch.inf
    is_positive = torch.rand(30, generator=generator) < 0.4
    positive_scores, negative_scores = scores[:, is_positive, None], scores[:, None, ~is_positive]
    expected = (
        (positive_scores > negative_scores) + 0.5 * (positive_scores == negative_scores).double()
    ).mean((1, 2))
    torch.testing.assert_close(compute_auc(scores, is_positive), expected)


def test_auc_is_undefined_with_one_class_or_a_nan_score():
    scores = torch.tensor([[0.0, 1.0], [0.0, 1.0], [torch.nan, 1.0]])
    is_positive = torch.tensor([[True, True], [False, False], [False, True]])
    assert compute_auc(scores, is_positive).isnan().all()
    assert compute_auc(torch.empty(0), torch.empty(0, dtype=torch.bool)).isnan()
