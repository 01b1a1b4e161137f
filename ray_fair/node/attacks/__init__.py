"""Attacks: stages whose output is an `Edit` (a graph perturbation)."""
