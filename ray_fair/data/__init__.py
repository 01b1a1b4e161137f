"""Dataset readers, downloads and generators. Only `pyg` imports torch."""
