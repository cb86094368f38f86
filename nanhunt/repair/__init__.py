"""Trials of candidate fixes, and the search for a set of them that leaves the model clean."""
