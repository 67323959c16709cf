"""A graph as both routes record it, and the text that the daemon gets."""
