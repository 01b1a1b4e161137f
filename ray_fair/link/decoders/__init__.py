"""Methods that score pairs of nodes from frozen embeddings."""
