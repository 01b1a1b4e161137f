"""Loaders of the named datasets."""
