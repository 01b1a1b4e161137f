"""Statistics and verdicts computed from recorded runs."""
