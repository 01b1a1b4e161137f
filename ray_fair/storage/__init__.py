"""The store of stage outputs and results, on a local or remote filesystem."""
