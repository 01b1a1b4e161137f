"""The remarks that tables print beside failed, collapsed or otherwise unreliable runs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ray_fair.core.results import DEGENERATE

REMARKS = {
    DEGENERATE: "without an eligible epoch",
    "constant_on_test": "constant on the test nodes",
    "oracle": "with a collapsed oracle",
    "anpo": "unchanged by ANPO",
}
"""The remark for each name of a run's note, most severe first."""


def parse_note_names(notes: Any) -> list[str]:
    """Return the keys of `REMARKS` that occur in a value of the `notes` column."""
    text = f"; {notes}" if isinstance(notes, str) else ""
    return [name for name in REMARKS if f"; {name}:" in text]


def count_remarks(
    finished_mask: Iterable[bool], collapsed_mask: Iterable[bool], notes: Iterable[Any]
) -> Counter[str]:
    """Count the runs by their most severe remark. Each argument has one item per run."""
    counts = Counter[str]()
    for is_finished, is_collapsed, text in zip(finished_mask, collapsed_mask, notes, strict=True):
        if not is_finished:
            counts["failed"] += 1
        elif is_collapsed:
            counts["collapsed"] += 1
        elif names := parse_note_names(text):
            counts[REMARKS[names[0]]] += 1
    return counts


def format_remarks(counts: Counter[str]) -> str:
    """Return, for example, `1 failed, 2 collapsed`."""
    return ", ".join(f"{count} {remark}" for remark, count in counts.items())
