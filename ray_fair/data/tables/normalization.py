"""Normalization of cell values and column names, so that equivalent spellings compare equal."""

import re
import unicodedata
from decimal import Decimal

BOOLEANS = {"false": 0, "f": 0, "no": 0, "n": 0, "true": 1, "t": 1, "yes": 1, "y": 1}
MISSING_MARKERS = ("", "nan", "n/a", "#n/a", "<na>", "null", "\\n", "?", "-", "--", "–", "—", ".")
AMBIGUOUS_MARKERS = ("na", "none")
"""Missing-value markers that are also category names, such as NA for North America."""

# A comma before exactly three digits may be a thousands separator, so it does not match.
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[-+]?\d{1,3})?", re.ASCII)


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding to `text`, and collapse its whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split()).casefold()


def parse_decimal(text: str) -> Decimal | None:
    """Return the exact value of `text`, or None if it is not a number."""
    text = normalize_text(text)
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def normalize_value(text: str) -> str:
    """Return one key for `12`, `012`, `12.0` and `1.2e+01`, and one for `Male` and `male`."""
    if text.isascii() and text.isdigit():
        return text.lstrip("0") or "0"
    value = parse_decimal(text)
    if value is None:
        return normalize_text(text).rstrip(".")
    digits = f"{value:f}" if value else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def normalize_name(name: str) -> str:
    """Normalize the case and word separators of a column name, and strip NumPy's `#` prefix."""
    return normalize_text(name.replace("_", " ").replace("-", " ")).lstrip("# ") or name
