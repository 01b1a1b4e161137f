"""Tests a paper's claims on per-seed paired differences."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ray_fair.core.utility import GAIN, MIN_RELATIVE_GAIN, compute_qualified_mask
from ray_fair.report import statistics
from ray_fair.report.analysis.matching import (
    ComparisonGroup,
    ConfigurationIndex,
    FilterMatch,
    ItemSpec,
    RunFilter,
)
from ray_fair.report.labels import RECONSTRUCTION_NOTE, find_reconstructions
from ray_fair.report.statistics import PairedTest
from ray_fair.report.table import ReportTable, TableCell, TableSection

Arm = tuple[RunFilter, str]
"""A configuration and one of its metrics."""

_HEADER = ("Comparison", "Difference", "95% interval", "Cohen's dz", "Holm p", "Seeds", "Verdict")


@dataclass(frozen=True)
class Comparison:
    label: str
    arms: Sequence[Arm]
    compute_effects: Callable[[np.ndarray], np.ndarray] = lambda values: values[:, 0] - values[:, 1]
    """Maps values of shape (seeds, arms) to the per-seed effects, claimed to exceed `bound`."""
    bound: float = 0
    fairer_arm: int | None = None
    """The index of an arm that is claimed to be the fairer method, and so must be qualified."""


def compare_pair(
    label: str, high: RunFilter, low: RunFilter, metric: str, bound: float = 0
) -> Comparison:
    """Return the comparison "`metric` of `high` minus `metric` of `low` exceeds `bound`"."""
    return Comparison(label, [(high, metric), (low, metric)], bound=bound)


def compare_trend(
    label: str, base: RunFilter, key: str, steps: Sequence[float], metric: str
) -> Comparison:
    """Return the comparison "the least-squares slope of `metric` over `key` is positive"."""
    arms = [({**base, key: step}, metric) for step in steps]
    return Comparison(label, arms, lambda values: np.polyfit(steps, values.T, 1)[0])


@dataclass(frozen=True, kw_only=True)
class ClaimSpec(ItemSpec):
    comparisons: Sequence[Comparison]
    notes: Sequence[str] = ()

    @property
    def filters(self) -> Sequence[RunFilter]:
        return [run_filter for comparison in self.comparisons for run_filter, _ in comparison.arms]


def build_claim_table(claim: ClaimSpec, index: ConfigurationIndex) -> ReportTable:
    """Test `claim` on each group of comparable configurations in `index`."""
    sections, records = [], []
    has_reconstruction = any(map(find_reconstructions, claim.filters))
    evaluations = [(group, *_evaluate_group(claim, group)) for group in index.find_groups(claim)]
    covered_datasets = {
        group.dataset
        for group, verdict, _ in evaluations
        if group.has_paper_settings and verdict != statistics.NOT_RUN
    }
    for group, verdict, comparison_records in evaluations:
        if verdict == statistics.NOT_RUN:
            # "Not run" is reported at most once for each of the paper's datasets.
            if group.dataset in covered_datasets or not group.has_paper_settings:
                continue
            covered_datasets.add(group.dataset)
        is_indirect = not group.has_paper_settings or has_reconstruction or _uses_other_texts(group)
        section = TableSection(
            heading=group.heading,
            rows=[_format_record(record) for record in comparison_records],
            notes=group.notes,
            verdict=verdict,
            is_indirect=is_indirect,
            command=group.command,
        )
        sections.append(section)
        shared_fields = {
            "scope": group.heading,
            "settings": " ".join(group.notes),
            "claim": verdict,
        }
        records += [shared_fields | record for record in comparison_records]
    return ReportTable(
        name=claim.name,
        title=claim.title,
        header=_HEADER,
        label_column_count=1,
        sections=sections,
        notes=[*claim.notes, RECONSTRUCTION_NOTE] if has_reconstruction else claim.notes,
        records=records,
    )


def _uses_other_texts(group: ComparisonGroup) -> bool:
    """Return whether `group` uses ray_fair's generated Pokec texts. FairTAG's are unpublished."""
    reads_texts = any("encoder" in run_filter for run_filter in group.spec.filters)
    return reads_texts and group.dataset.startswith("pokec")


def _evaluate_group(claim: ClaimSpec, group: ComparisonGroup) -> tuple[str, list[dict[str, Any]]]:
    """Return the claim's verdict, and one CSV record per comparison."""
    matches = iter(group.matches)
    records, tests = zip(
        *(
            _run_comparison(comparison, list(islice(matches, len(comparison.arms))))
            for comparison in claim.comparisons
        ),
        strict=True,
    )
    claim_verdict, verdicts, p_values = statistics.evaluate_claim(tests)
    for record, test, verdict, p_value in zip(records, tests, verdicts, p_values, strict=True):
        is_tested = test and not math.isnan(test.mean)
        record |= {"holm_p": float(p_value) if is_tested else math.nan, "verdict": verdict}
    return claim_verdict, list(records)


def _run_comparison(
    comparison: Comparison, matches: Sequence[FilterMatch | None]
) -> tuple[dict[str, Any], PairedTest | None]:
    """Return the comparison's record, and its test against the bound.

    The test is None if an arm was not run, and has a NaN mean if the runs are invalid or too few.
    """
    estimates = dict.fromkeys(("difference", "low", "high", "cohens_dz"), math.nan)
    record = {"comparison": comparison.label, **estimates, "seeds": 0, "remarks": "", "run_ids": ""}
    samples = [match.sample for match in matches if match]
    if len(samples) < len(matches):
        return record, None
    shared_seeds = set.intersection(*(set(sample["seed"].tolist()) for sample in samples))
    arm_values = [
        sample.get_values_by_seed(metric)
        for sample, (_, metric) in zip(samples, comparison.arms, strict=True)
    ]
    seeds = sorted(shared_seeds.intersection(*arm_values))
    distinct_samples = list(dict.fromkeys(samples))
    is_valid = all(sample.is_valid for sample in distinct_samples)
    remarks = [sample.remarks for sample in distinct_samples if sample.remarks]
    if undefined_count := len(shared_seeds) - len(seeds):
        remarks.append(f"{undefined_count} without a value")
    if comparison.fairer_arm is not None:
        gains = [sample.compute_mean(GAIN) for sample in samples]
        if not compute_qualified_mask(gains)[comparison.fairer_arm]:
            is_valid = False
            remarks.append(f"less than {MIN_RELATIVE_GAIN:.0%} of the other method's gain")
    run_ids = [
        run_id
        for sample in distinct_samples
        for run_id in sample["run_id"][np.isin(sample["seed"], list(shared_seeds))]
    ]
    record |= {"seeds": len(seeds), "remarks": "; ".join(remarks), "run_ids": " ".join(run_ids)}
    if not seeds:
        return record, PairedTest(math.nan)
    effects = comparison.compute_effects(
        np.array([[arm[seed] for arm in arm_values] for seed in seeds])
    )
    test, bound_test = statistics.run_paired_tests(np.stack([effects, effects - comparison.bound]))
    low, high = test.interval
    record |= {"difference": test.mean, "low": low, "high": high, "cohens_dz": test.effect_size}
    if not is_valid or len(seeds) < statistics.MIN_SEED_COUNT:
        return record, PairedTest(math.nan)
    return record, bound_test


def _format_record(record: dict[str, Any]) -> list[TableCell]:
    def format_fields(template: str, *names: str) -> TableCell:
        numbers = [record[name] for name in names]
        return TableCell("" if any(map(math.isnan, numbers)) else template.format(*numbers))

    remarks = f" ({record['remarks']})" if record["remarks"] else ""
    return [
        TableCell(record["comparison"]),
        format_fields("{:+.2f}", "difference"),
        format_fields("[{:.2f}, {:.2f}]", "low", "high"),
        format_fields("{:+.2f}", "cohens_dz"),
        format_fields("{:.2g}", "holm_p"),
        TableCell("" if record["verdict"] == statistics.NOT_RUN else f"{record['seeds']}{remarks}"),
        TableCell(verdict=record["verdict"]),
    ]
