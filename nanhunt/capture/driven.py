"""A watch whose steps are begun and ended by a framework's callbacks."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from nanhunt.capture.watcher import Watch

IdsOf = Callable[[Any], Any]


class DrivenWatch(Watch):
    _can_stop_errors = False

    def __init__(self, *args: Any, ids: IdsOf | None, see_through: nn.Module | None = None, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._ids_of, self._see_through = ids, see_through
        self._open = ExitStack()

    def begin(self, number: int, batch: Any) -> None:
        self.end()  # a framework may leave a batch early, without the closing callback
        self.steps = number
        self._open.enter_context(self.step(batch, self._ids_of and self._ids_of(batch)))

    def end(self, error: BaseException | None = None) -> None:
        if error is None:
            self._open.close()
        else:
            self._open.__exit__(type(error), error, error.__traceback__)
