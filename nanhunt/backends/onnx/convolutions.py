"""Gives each large convolution on the CPU a session that holds its filters.

ONNX Runtime then lays them out in blocks, as it does in a whole session, and the kernel takes a third less time.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import onnx
import onnxruntime as ort

from nanhunt.backends.onnx.sessions import session_with_weights
from nanhunt.batch.model import Array

MAX_BYTES = 64 << 20  # of filters, which take three times their size in the sessions
MAX_SESSIONS = 128  # each has its own threads


class Convolutions:
    """A node is given a session at first sight or never, so that it rounds alike in every run."""

    def __init__(self, weights: Iterable[Array], threads: int) -> None:
        self._weights = {id(each): each for each in weights if each.dtype == np.float32}
        self._threads = threads
        self._sessions: dict[Hashable, ort.InferenceSession | None] = {}
        self._bytes = 0

    def session(
        self, form: Hashable, filters: Mapping[str, Array], model: Callable[[], onnx.ModelProto]
    ) -> ort.InferenceSession | None:
        """`filters` include the bias. None if they are not the model's own weights, or the limits have been reached."""
        if not all(id(each) in self._weights for each in filters.values()):
            return None
        key = form, *map(id, filters.values())
        size = sum(each.nbytes for each in filters.values())
        if key not in self._sessions and len(self._sessions) < MAX_SESSIONS and self._bytes + size <= MAX_BYTES:
            self._bytes += size
            try:
                self._sessions[key] = session_with_weights(model(), filters, self._threads)
            except Exception:  # the shared session will say what is wrong with the node
                self._sessions[key] = None
        return self._sessions.get(key)
