"""Opens, runs and saves an ONNX model."""

from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import onnxruntime as ort

from nanhunt import dtypes
from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.interface import Backend
from nanhunt.backends.onnx import compare, loader, precision
from nanhunt.backends.onnx.handover import EDITING_WEIGHTS, block_lists
from nanhunt.backends.onnx.kernels import Kernels, NoKernel, Operation
from nanhunt.backends.onnx.lowering import nodes_for
from nanhunt.backends.onnx.reader import read_graph
from nanhunt.backends.onnx.schemas import opset_of, type_name
from nanhunt.backends.onnx.sessions import CPU, Provider, release_memory, whole_session
from nanhunt.backends.onnx.spans import Spans
from nanhunt.backends.onnx.stepper import Stepper
from nanhunt.backends.onnx.values import Held, conclude, hold
from nanhunt.backends.onnx.writer import write_model
from nanhunt.batch.model import Array, Batch, InputSpec, Signature
from nanhunt.errors import BadInput
from nanhunt.graph.edits import EditError, Widen
from nanhunt.graph.model import Graph, Site
from nanhunt.options import Options
from nanhunt.trace import Probe, Raised, Trace

MAX_FOLDED_BYTES = 256 << 20
_CUDA = "CUDAExecutionProvider"
_FOR_TRAINING = {
    "loss": "none",
    "optimizer": None,
    "lr": None,
    "eps": None,
    "steps": 1,
    "loss_scale": 1.0,
    "mode": None,
}


class OnnxBackend(Backend):
    format = "ONNX"
    may_widen_outputs = False  # their types are part of the signature
    weight_editing = EDITING_WEIGHTS

    def __init__(self, path: Path, options: Options) -> None:
        if options.precision in dtypes.OF_AUTOCAST:
            raise BadInput(
                f"precision={options.precision} is PyTorch's autocast, which ONNX lacks.", "Use fp16 or bf16."
            )
        self.provider, self.device = _choose_provider(options.device)
        self.second_provider = _second_provider(options.compare, self.provider)
        self.options = options.model_copy(update=_FOR_TRAINING)
        self.versions = {"onnx": onnx.__version__, "onnxruntime": ort.__version__}
        asked = options.model_dump(include=set(_FOR_TRAINING), exclude_defaults=True)
        unused = [name for name, value in asked.items() if value != _FOR_TRAINING[name]]
        self.not_checked = [
            "Gradients: ONNX runs forward only." + (f" Not used: {', '.join(unused)}." if unused else "")
        ]

        self.path, self.loaded = path, loader.load(path)
        self.proto, self.weights = self.loaded.proto, self.loaded.weights
        if dtype := dtypes.OF_PRECISION.get(options.precision):
            self.weights = precision.convert(self.loaded, dtype)
            self.decisions = [
                f"The graph was converted to {dtype}, keeping the types of its inputs and outputs. As in ONNX "
                "Runtime's converter, constants beyond its range became the nearest value that is finite and not 0."
            ]
        self.weight_bytes = sum(array.nbytes for array in self.weights.values())
        self.measured_weights: dict[str, Held] = {}
        self._transposed: dict[str, Array] = {}
        self.graph = read_graph(self.proto, self.weights)
        self.signature = Signature(tuple(_input_spec(each) for each in self.proto.graph.input))
        self.output_names = [each.name for each in self.proto.graph.output]
        self.kernels = Kernels(self.proto, self.provider, self.weights.values())
        self.spans: Spans | None = None  # known after the first run
        self._whole_session: ort.InferenceSession | None = None  # of a repair that was loaded again
        self._uploaded_operations: dict[str, list[Operation]] = {}
        self._lowered_operations: WeakKeyDictionary[Graph, dict[str, list[Operation]]] = WeakKeyDictionary()

    def run(self, graph: Graph, batch: Batch, options: Options, probe: Probe) -> Trace:
        if probe.plain and self._whole_session and not self._holds_halves(batch):
            return self._run_whole(self._whole_session, batch)
        self.kernels.forget_random_state()
        second = self.second_provider if probe.compare else None
        kernels = Kernels(self.proto, second) if second and second != self.provider else None
        trace = Stepper(self, graph, probe, options.seed, kernels).run(batch)
        ran_whole = graph is self.graph and trace.checkpoints  # a probed or broken-off run leaves none
        if ran_whole and self.spans is None and self.provider == CPU:
            self.spans = Spans(graph, self.kernels, trace)
        if second and options.compare != "cpu" and not trace.mismatch and not trace.raised:
            if any(site.op.startswith("Random") for site in graph.sites):
                trace.not_checked.append("The optimised session was not compared: the model draws random numbers.")
            else:
                trace.mismatch = compare.find_fusion_mismatch(self, graph, batch, trace, second)
        return trace

    def operations(self, graph: Graph, site: Site) -> list[Operation]:
        as_uploaded = site is self.graph.by_id.get(site.id) and site.op != "ConstantOfShape"
        known = self._uploaded_operations if as_uploaded else self._lowered_operations.setdefault(graph, {})
        if site.id not in known:
            nodes = [site.native.proto] if as_uploaded else nodes_for(graph, site, opset_of(self.proto))
            known[site.id] = [Operation(node) for node in nodes]
        return known[site.id]

    def transposed_weight(self, site: Site, operand: Array) -> Array | None:
        """A language model's head is often its embedding, transposed anew in each run. A session would fold that."""
        if site is not self.graph.by_id.get(site.id) or operand is not self.weights.get(site.native.proto.input[0]):
            return None
        if site.id in self._transposed:
            return self._transposed[site.id]
        if sum(each.nbytes for each in (operand, *self._transposed.values())) <= MAX_FOLDED_BYTES:
            with suppress(NoKernel):  # the caller's own attempt will say why
                [self._transposed[site.id]] = self.kernels.run(self.operations(self.graph, site)[0], [operand], seed=0)
        return self._transposed.get(site.id)

    def tensor(self, name: str) -> Array:
        return self.weights[name]

    def save(self, graph: Graph, folder: Path) -> list[Path]:
        path = folder / "model.fixed.onnx"
        return write_model(self.proto, graph, self.weights, self.loaded.from_nodes, path, self.loaded.external)

    def reopen(self, path: Path) -> "OnnxBackend":
        # Some of the optimiser's fusions fail on casts that are sound in themselves.
        # A CPU has few kernels for bfloat16, and a model that did not load before is not the repair's fault.
        session = None if self.options.precision == "bf16" else self._session_or_refusal(path)
        if isinstance(session, str) and not isinstance(self._session_or_refusal(self.path), str):
            raise EditError(f"ONNX Runtime does not load it: {session}")
        reopened = OnnxBackend(path, self.options.model_copy(update={"precision": "model"}))
        reopened._whole_session = None if isinstance(session, str) else session
        return reopened

    def close(self) -> None:
        self._transposed.clear()
        self.spans = None
        self.kernels.close()
        release_memory()

    def handover(self, graph: Graph, widening: Widen) -> dict[str, str]:
        return block_lists(graph, widening)

    def _session_or_refusal(self, path: Path) -> ort.InferenceSession | str:
        try:
            return whole_session(str(path), self.provider)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_out_of_memory(error)
            return short_message(error)

    def _holds_halves(self, batch: Batch) -> bool:
        """A whole session on the CPU would widen them, and so hide an overflow."""
        computing = (site for site in self.graph.sites if not site.plumbing)
        named = (name for site in computing for each in self.operations(self.graph, site) for name in each.named_types)
        given = (array.dtype.name for array in (*self.weights.values(), *batch.inputs.values()))
        return not {*named, *given}.isdisjoint(dtypes.HALVES)

    def _run_whole(self, session: ort.InferenceSession, batch: Batch) -> Trace:
        trace = Trace([], [])
        try:
            conclude(trace, self.output_names, [hold(each) for each in session.run(None, batch.inputs)])
        except Exception as error:
            raise_if_out_of_memory(error)
            trace.raised = Raised(short_message(error), None)
        return trace


def _input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise BadInput(f"The model's input {value.name} is not a tensor.", "Export it with tensors as its inputs.")
    shape = tuple(each.dim_value if each.dim_value > 0 else None for each in tensor.shape.dim)
    return InputSpec(value.name, np.dtype(type_name(tensor.elem_type)), shape if tensor.HasField("shape") else None)


def _choose_provider(device: str) -> tuple[Provider, str]:
    has_cuda = _CUDA in ort.get_available_providers()
    if device == "cpu" or (device == "auto" and not has_cuda):
        return CPU, "cpu"
    if not has_cuda:
        raise BadInput(f"The device {device} needs onnxruntime-gpu, which is not installed.", "Use device=auto.")
    index = int(device.partition(":")[2] or 0)
    return (_CUDA, {"device_id": index}), f"cuda:{index}"


def _second_provider(asked: str | None, first: Provider) -> Provider | None:
    if asked in (None, "cpu", "optimized"):
        return {None: None, "cpu": CPU, "optimized": first}[asked]
    if asked not in (installed := ort.get_available_providers()):
        raise BadInput(
            f"compare={asked} names a provider that is not installed.", f"Use one of {', '.join(installed)}."
        )
    return asked
