"""Watch a training loop, and record its failing step as a tape."""

from nanhunt.capture.restoring import restore
from nanhunt.capture.watcher import Watch

__all__ = ["Watch", "restore", "watch"]

watch = Watch
