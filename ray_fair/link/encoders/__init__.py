"""Methods that compute an embedding for each node."""
