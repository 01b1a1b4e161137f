"""Size limits of a dataset. Each is over ten times the size of Pokec-z."""

MAX_FILE_BYTES = 4_000_000_000
"""Applies to a table's file both before and after decompression."""
MAX_DENSE_CELLS = 500_000_000
MAX_FEATURES = 100_000
MAX_GENERATED_EDGES = 50_000_000
MAX_CLASSES = 1_000
"""Applies to label classes and to sensitive groups."""
MAX_CATEGORIES = 10_000
"""Applies to each column under `categorical`."""
HEADER_SEARCH_ROW_COUNT = 100
"""The header must be among this many leading rows."""
