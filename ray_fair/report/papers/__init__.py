"""Each paper's tables, figures and claims, as data."""
