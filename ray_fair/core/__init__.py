"""Types and helpers that every layer uses. Nothing here imports torch."""
