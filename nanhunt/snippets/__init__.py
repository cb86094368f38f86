"""A graph edit as code to paste: the user's own line rewritten where we hold it, and a general form where not."""
