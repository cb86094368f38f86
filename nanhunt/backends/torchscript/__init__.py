"""Scripted and traced models. Only this package touches the private graph classes in `torch._C`."""
