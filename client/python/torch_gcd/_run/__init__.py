"""A compiled graph, and what happens at each call of it."""
