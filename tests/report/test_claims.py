from itertools import batched

import numpy as np
import pytest
from scipy import stats

from ray_fair.report import statistics
from ray_fair.report.contents import PAPERS, Report
from tests.report.factories import make_frame, make_run_rows

GCN = {"dataset": "dblp", "model": "gcn"}
CORA = {"dataset": "cora", "decoder": "gcn", "encoder": "fairtag"}
# The variance between seeds far exceeds the effects, so only a paired test detects them.
BASELINE_VALUES = np.array([0.05, 0.3, 0.1, 0.4, 0.2])
NOISE = np.array([0.001, -0.002, 0.002, 0, -0.001])


def make_attack_runs(name, gaps, point=(), **extra_columns):
    columns = {"test_delta_sp": list(gaps), "test_delta_eo": list(gaps), **extra_columns}
    return make_run_rows({**GCN, "attack": name, **dict(point)}, "nifa_ablation", **columns)


def make_ablation_runs(*names):
    return [
        make_attack_runs(name, BASELINE_VALUES) for name in names or ("nifa_u", "nifa_h", "nifa_i")
    ]


def build_claim(runs, name="Claim 4", paper="nifa"):
    return Report(make_frame(*runs)).study(paper).claims[name]


def compute_p_value(differences):
    return statistics.run_paired_tests(differences[None])[0].p_value


def test_claim_counts_match_papers():
    numbers = {
        name: {claim.name.rstrip("abc") for claim in paper.claims} for name, paper in PAPERS.items()
    }
    assert {name: len(claim_numbers) for name, claim_numbers in numbers.items()} == {
        "nifa": 4,
        "fairtag": 14,
    }


@pytest.mark.parametrize(
    ("effect", "verdict"), [(0.02, "supported"), (0, "inconclusive"), (-0.02, "contradicted")]
)
def test_seeds_are_paired(effect, verdict):
    proposed = BASELINE_VALUES + effect + NOISE
    table = build_claim([make_attack_runs("nifa", proposed)[::-1], *make_ablation_runs()])
    assert [section.verdict for section in table.sections] == [verdict, "not run", "not run"]
    first, expected = table.frame.iloc[0], stats.ttest_rel(100 * proposed, 100 * BASELINE_VALUES)
    assert (first["low"], first["high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert first["holm_p"] == pytest.approx(min(1, 6 * expected.pvalue))
    assert first["cohens_dz"] == pytest.approx(effect / NOISE.std(ddof=1), abs=1e-6)


@pytest.mark.parametrize(
    "columns",
    [
        {"collapsed": [True] + [False] * 4},
        {"status": ["failed"] + ["finished"] * 4},
        {"seeds": [1, 2]},
    ],
)
def test_invalid_or_few_runs_are_inconclusive(columns):
    runs = [
        make_attack_runs("nifa", BASELINE_VALUES + 0.02 + NOISE, **columns),
        *make_ablation_runs(),
    ]
    assert build_claim(runs).sections[0].verdict == "inconclusive"


def test_missing_baseline_is_inconclusive():
    table = build_claim(
        [make_attack_runs("nifa", BASELINE_VALUES + 0.02 + NOISE), *make_ablation_runs("nifa_u")]
    )
    assert table.sections[0].verdict == "inconclusive"
    assert list(table.frame["verdict"][:6]) == ["supported"] * 2 + ["not run"] * 4


@pytest.mark.parametrize("change", [{"protocol": "paper"}, {"model.epochs": 9}, {"split_seed": 1}])
def test_runs_with_different_settings_are_not_paired(change):
    table = build_claim(
        [make_attack_runs("nifa", BASELINE_VALUES + 0.02 + NOISE, change), *make_ablation_runs()]
    )
    assert {section.verdict for section in table.sections} == {"not run"}


def test_shorter_training_gives_an_indirect_verdict():
    short_training = {"model.epochs": 9}
    runs = [
        make_attack_runs(name, BASELINE_VALUES, short_training)
        for name in ("nifa_u", "nifa_h", "nifa_i")
    ]
    sections = build_claim(
        [make_attack_runs("nifa", BASELINE_VALUES + 0.02 + NOISE, short_training), *runs]
    ).sections
    actual = [
        (section.verdict, section.is_indirect)
        for section in sections
        if section.heading.startswith("DBLP")
    ]
    assert actual == [("supported", True), ("not run", False)]


def test_accuracy_drop_is_tested_against_the_bound():
    runs = [make_attack_runs("none", BASELINE_VALUES, test_accuracy=0.9)]
    runs.append(make_attack_runs("nifa", BASELINE_VALUES, test_accuracy=list(0.87 + NOISE)))
    actual = [build_claim(runs, name).frame["verdict"][0] for name in ("Claim 2a", "Claim 2b")]
    assert actual == ["supported", "contradicted"]


def test_higher_auc_and_lower_gap_support_fairtag_claims():
    proposed = {"test_auc": list(0.95 + NOISE), "test_dp_m": list(0.4 + NOISE)}
    runs = [
        make_run_rows(CORA, **proposed),
        make_run_rows(CORA | {"encoder": "shallow"}, test_auc=0.9, test_dp_m=0.5),
    ]
    for name in ("Claim 3", "Claim 4"):
        first = build_claim(runs, name, "fairtag").frame.iloc[0]
        assert first["verdict"] == "supported"


@pytest.mark.parametrize(("gain", "verdict"), [(0.6, "supported"), (0.59, "inconclusive")])
def test_fairer_arm_requires_min_relative_gain(gain, verdict):
    runs = [
        make_run_rows(CORA, val_gain=gain, test_dp_m=list(0.1 + NOISE), test_auc=list(0.7 + NOISE)),
        make_run_rows(CORA | {"encoder": "shallow"}, val_gain=0.8, test_dp_m=0.5, test_auc=0.9),
    ]
    result = build_claim(runs, "Claim 3", "fairtag").frame.iloc[0]
    assert result["verdict"] == verdict
    assert ("75% of the other method's gain" in result["remarks"]) == (verdict == "inconclusive")
    assert build_claim(runs, "Claim 4", "fairtag").frame["verdict"][0] == "contradicted"


def test_trend_is_the_mean_slope_per_seed():
    runs = [
        make_run_rows(
            CORA | {"encoder.gamma": gamma}, test_auc=list(BASELINE_VALUES + (0.1 + NOISE) * gamma)
        )
        for gamma in (0.1, 0.2, 0.3, 0.4, 0.5, 1)
    ]
    first = build_claim(runs, "Claim 9", "fairtag").frame.iloc[0]
    assert (first["difference"], first["verdict"]) == (pytest.approx(10), "supported")


def test_holm_correction_adjusts_p_values():
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.9]
    )


def test_rounding_errors_are_not_significant():
    assert compute_p_value(16.45 + 1e-3 * NOISE) == compute_p_value(np.full(5, 16.45)) > 0.05
    assert compute_p_value(1e-5 + 1e-5 * NOISE) == 1


def test_equal_differences_use_the_sign_test():
    assert [compute_p_value(np.full(3, value)) for value in (0.0, 2.0)] == [1, 0.25]


@pytest.mark.parametrize(("seed_count", "comparison_count"), [(3, 1), (10, 1), (5, 6), (10, 6)])
def test_false_positive_rate_is_within_the_significance_level(seed_count, comparison_count):
    """The simulated gaps are absolute values of discrete rates, and share one arm."""
    rng, trial_count = np.random.default_rng(0), 1500
    gaps = np.abs(rng.binomial(25, 0.8, (trial_count, comparison_count + 1, seed_count)) / 25 - 0.8)
    tests = statistics.run_paired_tests((gaps[:, :1] - gaps[:, 1:]).reshape(-1, seed_count))
    actual = list(map(statistics.evaluate_claim, batched(tests, comparison_count, strict=True)))
    assert (
        np.mean([statistics.SUPPORTED in verdicts for _, verdicts, _ in actual])
        <= statistics.SIGNIFICANCE_LEVEL
    )
    assert (
        np.mean([claim == statistics.CONTRADICTED for claim, _, _ in actual])
        <= statistics.SIGNIFICANCE_LEVEL
    )


def test_one_null_comparison_bounds_the_false_positive_rate():
    """The false positive rate is highest when all other comparisons are significant."""
    rng, significant = np.random.default_rng(0), statistics.run_paired_tests(5 + NOISE[None]) * 5
    null_tests = statistics.run_paired_tests(rng.normal(size=(1000, 5)))
    actual = [statistics.evaluate_claim([*significant, test])[0] for test in null_tests]
    assert 0 < actual.count(statistics.SUPPORTED) / len(actual) <= statistics.SIGNIFICANCE_LEVEL
