"""The format-neutral graph that analysis, rules and repair work on, and the edits that change it."""
