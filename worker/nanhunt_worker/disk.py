"""File operations that stay right when a process is killed halfway."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(text, encoding="utf-8")
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def remove(path: Path) -> None:
    """Remove a file or a tree as far as it will go. A later sweep takes what is left."""
    with suppress(OSError, RecursionError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def try_lock(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[bool]:
    """Whether an existing file's lock was free, and is now held. The kernel frees it when its holder dies."""
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
            held = True
        except BlockingIOError:
            held = False
        yield held


def is_locked(path: Path) -> bool:
    try:
        with try_lock(path, fcntl.LOCK_SH) as free:
            return not free
    except FileNotFoundError:
        return False
