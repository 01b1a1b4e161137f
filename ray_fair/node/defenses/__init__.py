"""Defenses: stages that mask training labels, add nodes, or do both."""
