"""A captured training step, or a recorded live module, as a backend."""

from nanhunt.backends.tape.backend import open_tape

__all__ = ["open_tape"]
