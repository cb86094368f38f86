"""What the libraries raise, in words fit for a report."""

import re

from nanhunt.errors import CouldNotFinish

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|failed to allocate|bad allocation", re.I)
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S*/\S+\.(?:cc|cpp|h):\d+ (?:.*?\) (?:const )?)?")


def raise_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        kind = "GPU memory" if "CUDA" in str(error) else "memory"
        raise CouldNotFinish(f"The model ran out of {kind}. Try a smaller batch that still fails.") from error


def short_message(error: BaseException) -> str:
    """The error's own sentence, without the traceback that TorchScript wraps around it."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = re.split(r"\n(?=(?:\w+\.)*\w*(?:Error|Exception): )", text)[-1]
    first = text.partition("\n")[0].removeprefix("RuntimeError: ")
    return _NOISE.sub("", first)[:400] or type(error).__name__
