"""Cluster resources, and scheduling with Ray Core, Tune and Train."""
