"""Protection against formula injection in CSV files."""

import pandas as pd


def escape_csv_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    return table.replace(r"^([=+\-@\t\r'])", r"'\1", regex=True)
