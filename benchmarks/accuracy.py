"""How often each tool names the right op, on those failures in `tests/corpus` whose answer is an op.

The peers get the benefit of the doubt. They run on the eager model, an op that raises counts as named, and so does an
op whose backward node or inner kernel is named.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nanhunt
from benchmarks import onnx_peers, torch_peers
from benchmarks.table import Job, Row, Settings
from nanhunt.errors import NanhuntError
from tests.corpus import CASES
from tests.corpus.case import Case
from tests.corpus.plain import Upload, halved

# Most of these models hold an attention mask, whose harmless -inf stops the second recipe but not the third.
RECIPES = ("first NaN", "first NaN or Inf", "first NaN or Inf from finite operands")
INNER_KERNELS = {
    "_weight_norm": "_weight_norm_interface",
    "batch_norm": "native_batch_norm",
    "cross_entropy_loss": "_log_softmax nll_loss_forward nll_loss sum",
    "kl_div": "mul xlogy",
    "layer_norm": "native_layer_norm",
    "linalg_cholesky": "linalg_cholesky_ex _linalg_check_errors",
    "linalg_inv": "linalg_inv_ex _linalg_check_errors",
    "poisson_nll_loss": "exp",
    "scaled_dot_product_attention": "_scaled_dot_product_flash_attention_for_cpu bmm _safe_softmax",
}


def right_op(settings: Settings) -> Iterator[Job]:
    cases = [case for case in CASES.values() if case.answer and case.answer.ops][:: 8 if settings.quick else 1]
    yield "PyTorch", partial(_score, [case for case in cases if case.format != "onnx"], settings.device)
    yield "ONNX", partial(_score, [case for case in cases if case.format == "onnx"], settings.device)


def _score(cases: Sequence[Case], device: str) -> list[Row]:
    right = Counter[str]()
    for case in cases:
        assert case.answer
        with TemporaryDirectory() as folder:
            upload = case.build(Path(folder))
            ours = _nanhunt(upload, device)
            peers = _onnx_peers(upload) if case.format == "onnx" else _torch_peers(upload)
        labels = case.answer.ops.split()
        kernels = [kernel for label in labels for kernel in INNER_KERNELS.get(label, "").split()]
        right.update({peer: _is_among(op, labels + kernels) for peer, op in peers.items()})
        if _is_among(ours, labels):
            right["nanhunt"] += 1
        else:
            print(f"{case.name}: nanhunt names {ours}, not {case.answer.ops}", file=sys.stderr)
    hits = right.pop("nanhunt", 0)
    beside = "; ".join(f"{peer} {count / len(cases):.0%}" for peer, count in right.items())
    measured = f"{hits / len(cases):.0%} ({hits} of {len(cases)})"
    return [Row("Names the right op, on model-labelled failures", measured, "all", hits == len(cases), beside)]


def _nanhunt(upload: Upload, device: str) -> str | None:
    try:
        report = nanhunt.diagnose(upload.model_path, upload.batch_path, device=device, **upload.options)
    except NanhuntError:
        return None
    return report.culprits[0].op if report.culprits else None


class _Recipes(TorchDispatchMode):
    """The first op that gives a bad value, in three readings of "bad". Going backward, the autograd node."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, str] = {}
        self.raised: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        node = torch._C._current_autograd_node()
        name, was_finite = node.name() if node else func.overloadpacket.__name__, torch_peers.is_finite(args)
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            self.raised = name
            raise
        if torch_peers.gave_non_finite(func, result):
            has_nan = any(tensor.isnan().any() for tensor in torch_peers.floats(result))
            for recipe in compress(RECIPES, (has_nan, True, was_finite)):
                self.first.setdefault(recipe, name)
        return result


def _torch_peers(upload: Upload) -> dict[str, str | None]:
    eager, recipes = replace(upload, model_path=None), _Recipes()
    assert isinstance(eager.eager, torch.nn.Module)
    with torch_peers.anomaly_mode():
        accused = re.search(r"Function '(\w+)' returned nan", eager.run().symptom or "")
    eager.eager.register_forward_pre_hook(lambda *_: recipes.first.clear())  # copying the model does not count
    with recipes:
        eager.run()
    named = {"`detect_anomaly`": accused and accused[1]} | {recipe: recipes.first.get(recipe) for recipe in RECIPES}
    return {peer: op or recipes.raised for peer, op in named.items()}


def _onnx_peers(upload: Upload) -> dict[str, str | None]:
    model = upload.load()
    if upload.options.get("precision") == "fp16":
        model = halved(model)
    dtypes = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    inputs = {
        name: tensor.numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(dtypes[name]))
        for name, tensor in upload.batch.items()
    }
    node = onnx_peers.first_bad_node(model, inputs, "cpu")
    return {"first NaN or Inf, marking every output": node.op_type if node else None}


def _is_among(op: str | None, names: Sequence[str]) -> bool:
    return op is not None and _stem(op) in map(_stem, names)


def _stem(op: str) -> str:
    """`aten::log_`, `aten.log.default`, `LogBackward0` and `Log` are all `log`."""
    return re.sub(r"^aten(::|\.)|\..*|Backward\d*$|_", "", op).lower()
