"""Resolving, loading, running and fine-tuning language models."""
