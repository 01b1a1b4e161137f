from math import isnan, nan

import pytest
import torch

from ray_fair.metrics.node import GroundTruth, compute_node_metrics, evaluate_logits, is_constant

MAIN_METRICS = ("accuracy", "delta_sp", "delta_eo", "delta_eo_pos")


def evaluate_digits(labels, predictions, groups, protocol="strict", group_count=2):
    """Return the metrics and notes for strings of one digit per node. `?` is an unknown group."""
    label_tensor, prediction_tensor, group_tensor = (
        torch.tensor([-1 if digit == "?" else int(digit) for digit in digits])
        for digits in (labels, predictions, groups)
    )
    class_count = max(2, int(label_tensor.max()) + 1)
    return evaluate_logits(
        torch.eye(class_count)[prediction_tensor],
        GroundTruth(label_tensor, group_tensor, class_count, group_count),
        protocol,
    )


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (("1110011000", "1101010000", "0000011111"), (7 / 10, 2 / 5, 1 / 3, 1 / 6)),
        (("1110011000", "1111111111", "0000011111"), (1 / 2, 0, 0, 0)),
        (("01220112", "01200122", "00001111"), (3 / 4, 1 / 6, 1 / 3, nan)),
        (("11000", "10010", "00011", "strict"), (3 / 5, 1 / 6, 1 / 2, nan)),
        (("11000", "10010", "00011", "paper"), (3 / 5, 1 / 6, 1 / 4, nan)),
        (("1100", "1000", "0000", "strict"), (3 / 4, nan, nan, nan)),
        (("1100", "1000", "0000", "paper"), (3 / 4, nan, nan, nan)),
        (("1100", "1000", "0011"), (3 / 4, 1 / 2, nan, nan)),
        (("10101", "10000", "0011?"), (3 / 5, 1 / 2, 1 / 2, 1)),
        (("101010", "111000", "001122", "strict", 3), (4 / 6, 1, 1, 1)),
        (("10", "10", "00", "strict", 1), (1, nan, nan, nan)),
    ],
)
def test_node_metrics_equal_known_values(case, expected):
    metrics, notes = evaluate_digits(*case)
    assert [metrics[name] for name in MAIN_METRICS] == pytest.approx(expected, nan_ok=True)
    assert all(notes[name].startswith("undefined: ") for name in metrics if isnan(metrics[name]))


def test_notes_name_the_missing_group_or_class():
    assert not evaluate_digits("1010", "1000", "0011")[1]
    assert evaluate_digits("11000", "10010", "00011")[1]["delta_eo"] == (
        "partial: group 1 has no node of class 1"
    )
    metrics, notes = evaluate_digits("1010", "1000", "0011", group_count=3)
    assert (metrics["delta_sp"], notes["delta_sp"]) == (0.5, "partial: group 2 has no node")


def test_f1_uses_positive_class():
    metrics, _ = evaluate_digits("0" * 17 + "111", "0" * 20, "01" * 10)
    assert (metrics["accuracy"], metrics["f1_pos"], metrics["auc"]) == (0.85, 0, 0.5)
    assert (metrics["predicted_share_0"], metrics["predicted_share_1"]) == (1, 0)


def test_signed_gaps_are_group_0_minus_group_1():
    metrics, _ = evaluate_digits("1110011000", "1101010000", "1111100000")
    assert (metrics["signed_sp"], metrics["signed_eo_pos"]) == pytest.approx((-2 / 5, -1 / 6))


def test_tied_logits_predict_lower_class():
    truth = GroundTruth(torch.tensor([0, 0]), torch.tensor([0, 1]), 2, 2)
    assert compute_node_metrics(torch.zeros(2, 2), truth, "strict")["accuracy"] == 1
    assert is_constant(torch.tensor([[0.0, 0.0], [1.0, 0.0]]))


@pytest.mark.parametrize("seed", range(6))
def test_batched_metrics_match_definitions(seed):
    generator = torch.Generator().manual_seed(seed)
    class_count, group_count = 2 + seed % 3, 2 + seed % 2
    labels, groups = (
        torch.randint(count, (200,), generator=generator) for count in (class_count, group_count)
    )
    logits = torch.randn(3, 200, class_count, generator=generator)
    metrics = compute_node_metrics(
        logits, GroundTruth(labels, groups, class_count, group_count), "strict"
    )

    def compute_gap(is_positive, mask):
        rates = [
            is_positive[mask & (groups == group)].double().mean() for group in range(group_count)
        ]
        return float(max(rates) - min(rates))

    for index, predictions in enumerate(logits.argmax(-1)):
        expected_sp = (
            sum(compute_gap(predictions == label, labels >= 0) for label in range(class_count))
            / class_count
        )
        expected_eo = (
            sum(compute_gap(predictions == label, labels == label) for label in range(class_count))
            / class_count
        )
        assert [metrics[name][index] for name in MAIN_METRICS[1:3]] == pytest.approx(
            [expected_sp, expected_eo]
        )
