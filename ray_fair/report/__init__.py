"""Reports, summaries and model selection, computed from recorded runs."""
