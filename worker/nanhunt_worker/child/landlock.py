"""Landlock: which files a process may open. See the kernel's Documentation/userspace-api/landlock.rst."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # the same on every architecture
ASK_VERSION = PATH_BENEATH = 1

WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(1, 6))
MAKE_DIR, MAKE_FILE, REFER, TRUNCATE, IOCTL_DEVICE = (1 << bit for bit in (7, 8, 13, 14, 15))
FILE_RIGHTS = WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEVICE

READ = READ_FILE | READ_DIR
USE = READ | FILE_RIGHTS
OWN = USE | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_FILE | REFER  # no links, sockets, pipes or devices


def restrict(rules: Iterable[tuple[Path, int]]) -> None:
    """Deny this thread, and those that it starts, everything but these rights beneath these paths."""
    version = _call(CREATE_RULESET, None, 0, ASK_VERSION)
    known = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(version, 16)) - 1
    ruleset = _call(CREATE_RULESET, struct.pack("=Q", known), 8, 0)
    for path, rights in rules:
        try:
            target = os.open(path, os.O_PATH)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        allowed = rights & known if path.is_dir() else rights & known & FILE_RIGHTS
        _call(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, target), 0)
        if not path.is_relative_to("/proc"):  # procfs forgets an inode that is not held open, and its rule with it
            os.close(target)
    _call(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
