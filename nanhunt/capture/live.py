"""Record one forward pass of a live module as a tape, leaving the module and the random state as they were."""

import inspect
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanhunt import dtypes
from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.pytorch.arrays import to_tensor, torch_dtype
from nanhunt.backends.pytorch.autocast import cast_for
from nanhunt.backends.pytorch.kernels import HalfOnCpu
from nanhunt.capture.archive import write_capture
from nanhunt.capture.format import FUNCTION
from nanhunt.capture.intercept import unrecorded
from nanhunt.capture.nesting import substitute, tensors_in
from nanhunt.capture.recorder import Recorder
from nanhunt.capture.rehearsal import Recording
from nanhunt.capture.state import Snapshot, Trainee
from nanhunt.errors import BadInput
from nanhunt.graph.model import Site
from nanhunt.options import Options


def record(model: nn.Module, batch_objects: Sequence[Any], options: Options, folder: Path) -> Path:
    """`batch_objects` are the model's arguments, or one tuple or dict of them; the loss's target comes last."""
    trainee = Trainee(model, None)
    device = next((weight.device for weight in trainee.weights().values()), torch.device("cpu"))
    path = folder / f"{type(trainee.root).__name__}.zip"
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        copies = substitute(tuple(batch_objects), (torch.Tensor, np.ndarray), lambda each: _copy(each, device))
        call, target = _bind(trainee.root, copies, options)
        before = Snapshot(trainee)
        attributes = [(vars(module), dict(vars(module))) for module in trainee.root.modules()]
        try:
            recording = Recording(trainee, call.arguments, [], target)
            outputs = _run(trainee, call, recording, options, device)
            capture = recording.capture(time.time(), [], outputs, live=True)
        finally:
            for current, saved in attributes:  # counters and caches that the forward pass set
                current.clear()
                current.update(saved)
            before.restore_all()
    write_capture(capture, path)
    return path


def _copy(value: Any, device: torch.device) -> torch.Tensor:
    return to_tensor(value, device) if isinstance(value, np.ndarray) else value.detach().to(device, copy=True)


def _bind(model: nn.Module, given: tuple[Any, ...], options: Options) -> tuple[inspect.BoundArguments, Any]:
    signature = inspect.signature(model.forward)
    readings: list[tuple[Sequence[Any], Mapping[str, Any], Any]] = []
    if len(given) == 1 and isinstance(given[0], Mapping):
        readings.append(_by_name(signature, given[0], options))
    for args in (given, *given[:1]) if len(given) == 1 and isinstance(given[0], list | tuple) else (given,):
        readings.append((args[:-1], {}, args[-1]) if options.needs_target and args else (args, {}, None))
    for args, kwargs, target in readings:
        if options.needs_target and not isinstance(target, torch.Tensor):
            continue
        try:
            return signature.bind(*args, **kwargs), target
        except TypeError:
            continue
    target_too = f", and loss={options.loss} needs a target" if options.needs_target else ""
    raise BadInput(
        f"The batch does not fit: {_takes(model)}{target_too}.",
        "Pass the tensors in that order, with any target last, or one dict of them by name.",
    )


def _takes(model: nn.Module) -> str:
    return f"{type(model).__name__}.forward takes ({', '.join(inspect.signature(model.forward).parameters)})"


def _by_name(signature: inspect.Signature, entries: Mapping[str, Any], options: Options) -> tuple[Any, Any, Any]:
    target_name = (options.target or "target") if options.needs_target else None
    spare = [name for name in entries if name not in signature.parameters]
    if options.needs_target and options.target is None and target_name not in entries and len(spare) == 1:
        target_name = spare[0]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    kwargs = {name: each for name, each in entries.items() if name not in spare or (takes_any and name != target_name)}
    return (), kwargs, entries.get(target_name or "")


def _run(
    trainee: Trainee, call: inspect.BoundArguments, recording: Recording, options: Options, device: torch.device
) -> Any:
    model, recorder = trainee.root, recording.recorder
    if options.mode is not None:
        model.train(options.mode == "train")
    torch.default_generator.manual_seed(options.seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(options.seed)
    recorder.find_nan = True
    try:
        with ExitStack() as modes:
            modes.enter_context(HalfOnCpu())
            if options.precision in dtypes.OF_AUTOCAST:
                half = torch_dtype(dtypes.OF_AUTOCAST[options.precision])
                modes.enter_context(torch.autocast(device.type, half, cache_enabled=False))
                modes.enter_context(_CudaAutocast(half))
            modes.enter_context(recorder.recording())
            if options.precision != "model":
                given = [*trainee.weights().values(), *trainee.buffers().values(), *tensors_in(call.arguments)]
                modes.enter_context(_cast(given, torch_dtype(dtypes.OF_PRECISION.get(options.precision, "float32"))))
            outputs = tensors_in(model(*call.args, **call.kwargs))
            recorder.find_nan, recorder.last_nan = False, None
            references = recorder.refer(outputs)
            if options.loss != "none":
                _record_custom_backwards(recorder, outputs)
            return references
    except Exception as error:
        raise_if_out_of_memory(error)
        recording.error = error
        if not recording.ends_at_a_bad_value:
            raise BadInput(
                f"The model raised {type(error).__name__} on this batch: {short_message(error).rstrip('.')}.",
                f"{_takes(model)}; check that it runs on this batch by itself.",
            ) from error
        return None


@contextmanager
def _cast(tensors: list[torch.Tensor], dtype: torch.dtype) -> Iterator[None]:
    """The tape keeps the values as they were given, but its ops must be those that run in the precision asked for."""
    with unrecorded():
        originals = [(each, each.data) for each in tensors if each.is_floating_point()]
        for tensor, data in originals:
            tensor.data = data.to(dtype)
    try:
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def _record_custom_backwards(recorder: Recorder, outputs: list[torch.Tensor]) -> None:
    """They are Python code, which shows its ops only by running. The engine will choose the real loss."""
    roots = [each for each in outputs if each.requires_grad]
    forward_ops = len(recorder.ops)
    if roots and any(op.op == FUNCTION for op in recorder.ops):
        with suppress(RuntimeError):  # the replay says which backward is missing
            torch.autograd.backward(roots, [torch.ones_like(each) for each in roots])
    del recorder.ops[forward_ops:]


class _CudaAutocast(TorchDispatchMode):
    """The casts that the CPU's autocast lacks. The replay makes them too, but the model must see their types."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cast := cast_for(Site("", func._schema.name, {}, (), in_place=func._schema.is_mutable), self._dtype):
            op, settings = cast
            args = substitute(args, torch.Tensor, lambda each: op(each, *settings))
        return func(*args, **(kwargs or {}))
