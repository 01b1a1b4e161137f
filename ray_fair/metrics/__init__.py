"""Accuracy and fairness metrics."""
