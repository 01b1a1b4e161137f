"""Runs a plan. The only package that imports Ray and Optuna."""
