"""Opens, runs and saves a TorchScript module."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nanhunt.backends.failures import raise_if_out_of_memory, short_message
from nanhunt.backends.pytorch.backend import TorchBackend
from nanhunt.backends.pytorch.tracer import Tracer
from nanhunt.backends.pytorch.weights import Weights
from nanhunt.backends.torchscript import markers, writer
from nanhunt.backends.torchscript.arguments import call_arguments, input_specs
from nanhunt.backends.torchscript.inliner import Inliner
from nanhunt.backends.torchscript.reader import Reader
from nanhunt.batch.model import Batch, Signature
from nanhunt.errors import BadInput
from nanhunt.graph.expr import Const
from nanhunt.graph.model import Graph
from nanhunt.options import Options
from nanhunt.trace import Probe, Trace

_USES_AUTOGRAD = frozenset({"aten::is_grad_enabled", "aten::grad", "aten::backward", "aten::requires_grad_"})


class TorchScriptBackend(TorchBackend):
    format = "TorchScript"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(options)
        self.module, functions = _load(path, self.device)
        self.schema = self.module.forward.schema
        inliner = Inliner(self.module, functions)
        reader = Reader(inliner)
        self.inlined, self.graph, self.assigned = inliner.graph, reader.read(), reader.assigned
        self.needs_grad_mode = any(site.op in _USES_AUTOGRAD for site in self.graph.sites)
        self.weights = Weights(dict(self.module.named_parameters()), dict(self.module.named_buffers()))
        float_dtype = self.weights.float_dtype if options.precision == "model" else "float32"
        self.signature = Signature(input_specs(self.schema), np.dtype(float_dtype) if float_dtype else None)
        self._compiled: WeakKeyDictionary[Graph, dict[torch.dtype | None, Any]] = WeakKeyDictionary()

    def run(self, graph: Graph, batch: Batch, options: Options, probe: Probe) -> Trace:
        with self._attributes_restored(options), torch.jit.optimized_execution(False):
            return super().run(graph, batch, options, probe)

    def forward(
        self, graph: Graph, inputs: dict[str, torch.Tensor], tracer: Tracer, autocast: torch.dtype | None
    ) -> Any:
        function, templates = self._compile(graph, autocast)

        def listen(position: int, values: tuple[Any, ...]) -> None:
            if position == markers.LEAVING:
                tracer.leave(values)
            else:
                site, known, dynamic = templates[position]
                tracer.enter(site, known | dict(zip(dynamic, values, strict=True)))

        token = markers.listener.set(listen)
        try:
            return function(self.module._c, *call_arguments(self.schema, inputs))
        finally:
            markers.listener.reset(token)

    def current_buffers(self) -> Mapping[str, torch.Tensor]:
        return dict(self.module.named_buffers()) if self.assigned else self.weights.buffers

    def save(self, graph: Graph, folder: Path) -> list[Path]:
        script = writer.Writer(self.inlined, self.graph, graph, "cpu").write()
        torch._C._jit_pass_dce(script)
        method = self.module.graph  # never run, so it may be overwritten any number of times
        method.eraseOutput(0)
        for node in reversed(list(method.nodes())):
            node.destroy()
        method.setInsertPoint(method.return_node())
        method.registerOutput(method.insertGraph(script, list(method.inputs()))[0])
        path = folder / "model.fixed.pt"
        with self.weights.replaced(graph.tensors):
            self.module._c.save(str(path))
        return [path]

    def reopen(self, path: Path) -> "TorchScriptBackend":
        reopened = TorchScriptBackend(path, self.options)
        module, schema = reopened.module, reopened.schema
        reopened.plain_call = lambda inputs: module(*call_arguments(schema, inputs))
        return reopened

    def close(self) -> None:
        self._compiled.clear()

    def _compile(self, graph: Graph, autocast: torch.dtype | None) -> Any:
        compiled = self._compiled.setdefault(graph, {})
        if autocast not in compiled:
            script = writer.Writer(self.inlined, self.graph, graph, self.device).write(traced=True, autocast=autocast)
            templates = {}
            for position, site in enumerate(graph.sites):
                if not site.plumbing:
                    resolved = {name: graph.resolve(operand) for name, operand in site.operands.items()}
                    known = {name: each.value if isinstance(each, Const) else None for name, each in resolved.items()}
                    templates[position] = site, known, writer.dynamic_operands(graph, site)
            compiled[autocast] = torch._C._create_function_from_graph("traced", script), templates
        return compiled[autocast]

    @contextmanager
    def _attributes_restored(self, options: Options) -> Iterator[None]:
        """A scripted model may assign to its own attributes, and reads its mode from one."""
        names = self.assigned | ({"training"} if options.mode else set())
        modules = [module._c for module in self.module.modules()] if names else []
        saved = [(each, name, each.getattr(name)) for each in modules for name in names if each.hasattr(name)]
        try:
            if options.mode:
                self.module.train(options.mode == "train")
            yield
        finally:
            for module, name, value in saved:
                module.setattr(name, value)


def _load(path: Path, device: str) -> tuple[Any, torch._C.CompilationUnit]:
    """As `torch.jit.load`, which does not hand back the functions that the module calls."""
    functions = torch._C.CompilationUnit()
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            loaded = torch._C.import_ir_module(functions, str(path), torch.device(device), {}, False)  # type: ignore[call-arg]
            module = torch.jit._recursive.wrap_cpp_module(loaded)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise BadInput(
            f"{path.name} does not load in PyTorch {torch.__version__}: {short_message(error)}",
            "If it is not damaged, save it again with torch.jit.save, without ops from other libraries.",
        ) from error
    if not module._c._has_method("forward"):
        raise BadInput(
            f"{path.name} has no forward method.", "Script or trace a module whose forward is the call that fails."
        )
    return module, functions
