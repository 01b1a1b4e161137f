"""The built-in node classification models."""
