"""Record one forward pass of a live module as a tape, leaving the module and the random state as they were."""

import inspect
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nanhunt import dtypes
from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.pytorch.arrays import to_tensor, torch_dtype
from nanhunt.backends.pytorch.kernels import HalfOnCpu
from nanhunt.capture.archive import write_capture
from nanhunt.capture.nesting import substitute, tensors_in
from nanhunt.capture.rehearsal import Recording
from nanhunt.capture.state import Snapshot, Trainee
from nanhunt.errors import BadInput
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
            outputs = _run(trainee, call, recording, options)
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
    wanted = f"{type(model).__name__}.forward takes ({', '.join(signature.parameters)})"
    target_too = f", and loss={options.loss} needs a target" if options.needs_target else ""
    raise BadInput(
        f"The batch does not fit: {wanted}{target_too}.",
        "Pass the tensors in that order, with any target last, or one dict of them by name.",
    )


def _by_name(signature: inspect.Signature, entries: Mapping[str, Any], options: Options) -> tuple[Any, Any, Any]:
    target_name = (options.target or "target") if options.needs_target else None
    spare = [name for name in entries if name not in signature.parameters]
    if options.needs_target and options.target is None and target_name not in entries and len(spare) == 1:
        target_name = spare[0]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    kwargs = {name: each for name, each in entries.items() if name not in spare or (takes_any and name != target_name)}
    return (), kwargs, entries.get(target_name or "")


def _run(trainee: Trainee, call: inspect.BoundArguments, recording: Recording, options: Options) -> Any:
    model, recorder = trainee.root, recording.recorder
    if options.mode is not None:
        model.train(options.mode == "train")
    torch.manual_seed(options.seed)
    # The tape keeps the values as they were given, but its ops must be those that run in the precision asked for.
    floats = [each for each in (*trainee.weights().values(), *trainee.buffers().values()) if each.is_floating_point()]
    inputs = [each for each in tensors_in(call.arguments) if each.is_floating_point()]
    originals = [(each, each.data) for each in floats]
    if options.precision != "model":
        for each in floats + inputs:
            each.data = each.data.to(torch_dtype(dtypes.OF_PRECISION.get(options.precision, "float32")))
    recorder.find_nan = True
    try:
        with ExitStack() as modes:
            modes.enter_context(HalfOnCpu())
            modes.enter_context(recorder.recording())
            if options.precision in dtypes.OF_AUTOCAST:
                modes.enter_context(_KeepWidening())
            outputs = tensors_in(model(*call.args, **call.kwargs))
            recorder.last_nan = None
            return recorder.refer(outputs)
    except Exception as error:
        raise_if_out_of_memory(error)
        recording.error = error
        if not recording.ends_at_a_bad_value:
            raise BadInput(
                f"The model raised {type(error).__name__} on this batch: {short_message(error)}",
                "Check that it runs on these tensors by itself.",
            ) from error
        return None
    finally:
        for tensor, data in originals:
            tensor.data = data


class _KeepWidening(TorchFunctionMode):
    """Autocast is applied to the tape later. In this float32 run, `.float()` would do nothing and leave no op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        to_float32 = func is torch.Tensor.to and any(each is torch.float32 for each in (*args, *kwargs.values()))
        result = func(*args, **kwargs)
        if (to_float32 or func is torch.Tensor.float) and result is args[0]:
            return result.to(torch.float32, copy=True)
        return result
