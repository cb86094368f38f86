"""The part of a backend that all PyTorch formats share."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nanhunt import dtypes
from nanhunt.backends.interface import Backend
from nanhunt.backends.pytorch.arrays import to_array, torch_dtype
from nanhunt.backends.pytorch.handover import EDITING_WEIGHTS, wrap_modules
from nanhunt.backends.pytorch.kernels import HalfOnCpu, KernelMode, SecondDevice, Shadow
from nanhunt.backends.pytorch.step import Steps
from nanhunt.backends.pytorch.tracer import Tracer
from nanhunt.backends.pytorch.weights import Weights
from nanhunt.batch.model import Array, Batch
from nanhunt.errors import BadInput
from nanhunt.graph.edits import SetOperand, Widen
from nanhunt.graph.expr import Const
from nanhunt.graph.model import Graph
from nanhunt.graph.rewrite import edited
from nanhunt.options import Options
from nanhunt.trace import Probe, Trace

_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
_HALVES = (torch.float16, torch.bfloat16)


class TorchBackend(Backend):
    """A subclass sets `graph`, `signature` and `weights`, and supplies `forward`, `save` and `reopen`."""

    weights: Weights
    weight_editing = EDITING_WEIGHTS
    needs_grad_mode = False  # the forward pass itself uses autograd, or asks whether it is on
    plain_call: Callable[[dict[str, torch.Tensor]], Any] | None = None  # of a repair that was loaded again

    def __init__(self, options: Options) -> None:
        if options.compare not in (None, "cpu"):
            raise BadInput(f"compare={options.compare} is for ONNX models.", "For a PyTorch model use compare=cpu.")
        self.device = _choose_device(options.device)
        self.options = options
        self.versions = {"torch": str(torch.__version__)}
        self._in_mode: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()

    @abstractmethod
    def forward(
        self, graph: Graph, inputs: dict[str, torch.Tensor], tracer: Tracer, autocast: torch.dtype | None
    ) -> Any:
        """Run the graph once, telling the tracer of each site."""

    def make_optimizer(self, options: Options) -> torch.optim.Optimizer:
        """Called while the weights are lent, once for each run."""
        if not self.weights.trainable:
            raise BadInput("The model has no trainable parameter for the optimizer to update.", "Leave out optimizer.")
        settings = options.model_dump(include={"lr", "eps"}, exclude_none=True)
        kind = getattr(torch.optim, _OPTIMIZERS[str(options.optimizer)])
        optimizer: torch.optim.Optimizer = kind(self.weights.trainable.values(), **settings)
        return optimizer

    def before_update(self) -> None:
        """The place for gradient clipping."""

    def current_buffers(self) -> Mapping[str, torch.Tensor]:
        return self.weights.buffers

    @property
    def weight_bytes(self) -> int:  # type: ignore[override]
        return self.weights.size

    def tensor(self, name: str) -> Array:
        return to_array(self.weights.all[name])

    def handover(self, graph: Graph, widening: Widen) -> dict[str, str]:
        return wrap_modules(graph, widening)

    def run(self, graph: Graph, batch: Batch, options: Options, probe: Probe) -> Trace:
        casts = _casts(options, probe)
        if probe.plain and not self._runs_as_saved(graph, options):
            probe = replace(probe, plain=False)
        with ExitStack() as stack:
            stack.enter_context(self._isolated(options))
            stack.enter_context(self.weights.lent(casts, graph.tensors, train=options.optimizer is not None))
            modes: list[KernelMode] = []
            if probe.widen:
                modes.append(Shadow(probe.widen))
            elif self.device == "cpu" and self._may_use_halves(graph, batch, options):
                modes.append(HalfOnCpu())
            modes += [SecondDevice()] if probe.compare else []
            steps = Steps(self, self._with_mode(graph, options), batch, options, probe, casts, modes)
            for mode in modes:
                stack.enter_context(mode)
            return steps.run()

    @contextmanager
    def _isolated(self, options: Options) -> Iterator[None]:
        """Nothing of the caller's state reaches the run, and nothing of the run stays behind."""
        device = torch.device(self.device)
        gpus = [device.index] if device.type == "cuda" else []
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(gpus),
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
            torch.autograd.set_detect_anomaly(False),
            torch.set_grad_enabled(options.loss != "none" or self.needs_grad_mode),
        ):
            torch.default_generator.manual_seed(options.seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(options.seed)
            yield

    def _runs_as_saved(self, graph: Graph, options: Options) -> bool:
        """Only the traced run applies CUDA's autocast lists, the mode, and this device in place of a baked one."""
        devices = {str(graph.literal(site, "device") or "cpu") for site in graph.sites if "device" in site.operands}
        as_saved = options.precision not in dtypes.OF_AUTOCAST and not options.mode
        return self.plain_call is not None and as_saved and {self.device, *devices} == {"cpu"}

    def _may_use_halves(self, graph: Graph, batch: Batch, options: Options) -> bool:
        return (
            options.precision not in ("model", "fp32")
            or any(each.dtype in _HALVES for each in self.weights.all.values())
            or any(array.dtype.name in dtypes.HALVES for array in batch.inputs.values())
            or any(dtype in dtypes.HALVES for dtype in graph.dtypes.values())
        )

    def _with_mode(self, graph: Graph, options: Options) -> Graph:
        """Traces and exports bake the mode into the operands of dropout and BatchNorm."""
        if options.mode is None:
            return graph
        if graph not in self._in_mode:
            edits = [
                SetOperand(site.id, name, Const(options.mode == "train"))
                for site in graph.sites
                for name in site.operands.keys() & {"train", "training"}
                if isinstance(graph.literal(site, name), bool)
                and graph.resolve(site.operands.get("running_mean", Const(0))) != Const(None)
            ]
            # The types that a run learns belong to the caller's graph.
            self._in_mode[graph] = replace(edited(graph, edits), dtypes=graph.dtypes)
        return self._in_mode[graph]


def _choose_device(asked: str) -> str:
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return "cpu"
    index = int(asked.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise BadInput(
            f"The device {asked} is not there: {torch.cuda.device_count()} GPUs were found.", "Use device=auto."
        )
    return f"cuda:{index}"


def _casts(options: Options, probe: Probe) -> dict[torch.dtype, torch.dtype]:
    """What becomes of each type of weight and input. Autocast keeps full-precision weights."""
    if probe.widen:
        wide = dtypes.WIDER[probe.widen]
        return {torch_dtype(name): torch_dtype(wide) for name in dtypes.FLOATS if dtypes.is_narrower(name, wide)}
    if options.precision == "model":
        return {}
    wanted = torch_dtype(dtypes.OF_PRECISION.get(options.precision, "float32"))
    return {torch_dtype(name): wanted for name in dtypes.FLOATS}
