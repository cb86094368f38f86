"""Find the user's own line in the stack traces that model files carry."""

import linecache
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from nanhunt.report import Source

LINES_BEFORE, LINES_AFTER = 12, 6
MAX_SOURCE_BYTES = 4 << 20

_LIBRARY = re.compile(
    r"^<(string|eval_with_key|frozen)|^$"
    r"|(^|[/\\])(torch|lightning|pytorch_lightning|lightning_fabric|accelerate|onnxscript)[/\\](?!.*-packages)"
    r"(nn|_|functional|jit|fx|export|utils|autograd|amp|optim|distributions|distributed|overrides|onnx|linalg|cuda"
    r"|pytorch|fabric|loops|core|strategies|plugins|trainer|accelerator|function_libs)"
    r"|[/\\]transformers[/\\](trainer|utils|modeling_layers)"
    r"|[/\\]nanhunt[/\\](capture|backends)[/\\]"
)
_PYTHON_FRAME = re.compile(r'File "(.*)", line (\d+).*(?:\n(?!\s*File ")[ \t]*(.*))?')


def is_library(file: str) -> bool:
    """Whether this is PyTorch's or a training framework's own code, which the user cannot be asked to change."""
    return _LIBRARY.search(file) is not None


def innermost_user_frame(frames: Iterable[tuple[str, int, str | None]]) -> Source | None:
    """`frames` are (file, line, text), the innermost first."""
    return next((source_at(*frame) for frame in frames if not is_library(frame[0])), None)


@lru_cache(maxsize=4096)
def from_traceback(text: str) -> Source | None:
    frames = [(file, int(line), code or None) for file, line, code in _PYTHON_FRAME.findall(text)]
    return innermost_user_frame(reversed(frames))


def source_at(file: str, line: int, code: str | None = None) -> Source:
    """With the lines around it, if the file is on this machine and agrees with the text that the model holds."""
    lines = _lines(file)
    if not 0 < line <= len(lines) or (code is not None and lines[line - 1].strip() != code.strip()):
        return Source(file=file, line=line, code=code and code.strip())
    start = max(line - LINES_BEFORE, 1)
    context = [text.rstrip("\r\n") for text in lines[start - 1 : line + LINES_AFTER]]
    return Source(file=file, line=line, code=lines[line - 1].strip(), context=context, context_start=start)


def forget_files() -> None:
    """The user may have edited their source since the last model was opened."""
    from_traceback.cache_clear()
    _lines.cache_clear()


@lru_cache(maxsize=256)
def _lines(file: str) -> list[str]:
    # The name comes from the upload, so it may lead to nothing but Python source.
    try:
        path = Path(file).resolve()
        if path.suffix != ".py" or not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
            return []
    except (OSError, ValueError):
        return []
    linecache.checkcache(str(path))
    return linecache.getlines(str(path))
