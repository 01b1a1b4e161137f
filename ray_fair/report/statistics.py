"""The statistical tests behind the verdicts on table cells and on claims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ray_fair.core.utility import MIN_RELATIVE_GAIN

AGREES, DIFFERS, UNDECIDED = "agrees", "differs", "undecided"
NOT_COMPARABLE, SUSPECT, NOT_RUN = "not comparable", "published value suspect", "not run"
SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"

CELL_VERDICTS = (AGREES, DIFFERS, UNDECIDED, SUSPECT, NOT_COMPARABLE, NOT_RUN)

SIGNIFICANCE_LEVEL = 0.05
MIN_SEED_COUNT = 3
SCORE_MARGIN, GAP_MARGIN = 1.0, 2.0
"""In percentage points."""

CELL_RULE = (
    f"A cell agrees when the {1 - SIGNIFICANCE_LEVEL:.0%} Welch interval of our mean minus the "
    f"published mean lies within the margin: {SCORE_MARGIN:g} point for accuracy and AUC, "
    f"{GAP_MARGIN:g} for a gap. It differs when the interval lies entirely outside. It is "
    f"undecided otherwise, and also with fewer than {MIN_SEED_COUNT} seeds or with a failed, "
    "collapsed or undefined run. It is not comparable (n/c) unless it has the paper's data, "
    "settings, methods and protocol. The published numbers come from the paper protocol, so no "
    "strict run is comparable. A published value marked † is suspect, and gets no other verdict."
)
CLAIM_RULE = (
    "A claim is tested on each dataset from per-seed paired differences. Each of its comparisons "
    "gets a two-sided t-test, with Holm's correction over all of them at the "
    f"{SIGNIFICANCE_LEVEL:.0%} level. The claim is supported when every comparison is, "
    "contradicted when any is, and otherwise inconclusive. A comparison is inconclusive with fewer "
    f"than {MIN_SEED_COUNT} seeds, with a failed or collapsed run, or if the method that is "
    f"claimed to be fairer has less than {MIN_RELATIVE_GAIN:.0%} of the other's validation gain "
    "over a constant predictor. A claim with a comparison that was not run is never supported."
)
_EPSILON = 1e-4
"""In display units. Float32 sums differ by less than this between machines."""


@dataclass(frozen=True)
class MeanEstimate:
    mean: float
    interval: tuple[float, float] = (math.nan, math.nan)
    """The confidence interval of `mean`, or NaNs for a single seed."""


@dataclass(frozen=True)
class PairedTest(MeanEstimate):
    effect_size: float = math.nan
    """Cohen's dz."""
    p_value: float = 1.0
    """The two-sided p-value against a mean of zero, or 1 below `MIN_SEED_COUNT` seeds."""


def estimate_difference(
    values: np.ndarray, published_mean: float, published_std: float | None, published_count: int
) -> MeanEstimate:
    """Return the mean of `values` minus `published_mean`, with Welch's interval.

    Args:
        values: One per seed.
        published_mean: The mean of the published runs.
        published_std: Their population standard deviation. If None, the variance of `values` is
            used instead.
        published_count: The number of published runs.
    """
    difference, seed_count = float(values.mean()) - published_mean, len(values)
    if seed_count < 2:
        return MeanEstimate(difference)
    variance = float(values.var(ddof=1))
    observed_variance = variance / seed_count
    published_variance = (
        variance / published_count
        if published_std is None
        else published_std**2 / (published_count - 1)
    )
    total_variance = observed_variance + published_variance
    denominator = observed_variance**2 / (seed_count - 1) + published_variance**2 / (
        published_count - 1
    )
    is_welch = denominator > 0 and published_std is not None
    degrees_of_freedom = total_variance**2 / denominator if is_welch else seed_count - 1
    quantile = float(stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom))
    half_width = quantile * math.sqrt(total_variance)
    return MeanEstimate(difference, (difference - half_width, difference + half_width))


def classify_agreement(difference: MeanEstimate, margin: float) -> str:
    """Return the cell verdict from where the interval of `difference` lies against ±`margin`."""
    low, high = difference.interval
    if -margin <= low and high <= margin:
        return AGREES
    return DIFFERS if low > margin or high < -margin else UNDECIDED


def run_paired_tests(differences: np.ndarray) -> list[PairedTest]:
    """Run a t-test on each row of `differences`, or a sign test if the row's values are equal.

    Args:
        differences: Shape (comparisons, seeds), with at least one seed.
    """
    seed_count, means = differences.shape[1], differences.mean(1)
    if seed_count < 2:
        return [PairedTest(mean) for mean in means.tolist()]
    stds = differences.std(1, ddof=1)
    # Rates on a small test set can coincide, so zero variance does not imply certainty.
    p_values = np.where(np.abs(means) < _EPSILON, 1.0, 0.5 ** (seed_count - 1))
    lows, highs, effect_sizes = means.copy(), means.copy(), np.full_like(means, np.nan)
    if (has_variance := stds >= _EPSILON).any():
        t_test = stats.ttest_1samp(differences[has_variance], 0, axis=1)
        p_values[has_variance] = t_test.pvalue
        lows[has_variance], highs[has_variance] = t_test.confidence_interval(1 - SIGNIFICANCE_LEVEL)
        effect_sizes[has_variance] = means[has_variance] / stds[has_variance]
    if seed_count < MIN_SEED_COUNT:
        p_values[:] = 1
    rows = np.column_stack([means, lows, highs, effect_sizes, p_values]).tolist()
    return [
        PairedTest(mean, (low, high), effect_size, p_value)
        for mean, low, high, effect_size, p_value in rows
    ]


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return the adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)]


def evaluate_claim(tests: Sequence[PairedTest | None]) -> tuple[str, list[str], np.ndarray]:
    """Evaluate the claim that the mean of every comparison is above zero.

    Args:
        tests: One per comparison, or None for a comparison that was not run.

    Returns:
        The claim's verdict, each comparison's verdict, and each one's adjusted p-value.
    """
    p_values = apply_holm_correction([test.p_value if test else 1.0 for test in tests])
    verdicts = []
    for test, p_value in zip(tests, p_values, strict=True):
        if test is None:
            verdicts.append(NOT_RUN)
        elif p_value > SIGNIFICANCE_LEVEL:
            verdicts.append(INCONCLUSIVE)
        else:
            verdicts.append(SUPPORTED if test.mean > 0 else CONTRADICTED)
    if CONTRADICTED in verdicts:
        return CONTRADICTED, verdicts, p_values
    return verdicts[0] if len(set(verdicts)) == 1 else INCONCLUSIVE, verdicts, p_values
