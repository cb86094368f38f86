"""Which ops a tape may hold, and their forms that run on any device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from nanhunt.capture import aten
from nanhunt.capture.format import BACKWARD, FUNCTION, GRAD, LEAF, UPDATE, Op
from nanhunt.errors import BadInput

# Allowed are ATen's public ops on tensors and numbers, and these private ones, to which public functions dispatch.
_PRIVATE = (
    *("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_fused_moving_avg_obs_fq_helper"),
    *("_to_copy", "_safe_softmax", "_masked_softmax", "_local_scalar_dense", "_is_a"),
    *("_linalg_", "_fft_", "_cdist_", "_pdist_", "_euclidean_dist", "_embedding_bag", "_trilinear"),
    *("_adaptive_avg_pool", "_upsample_", "_native_batch_norm_legit", "_batch_norm_", "_weight_norm", "_prelu_kernel"),
    *("_unique", "_conj", "_neg_view", "_index_put_impl_", "_assert_async", "_efficientzerotensor", "_fake_quantize_"),
    *("_thnn_fused_", "_cudnn_rnn", "_addmm_activation", "_convolution", "_cholesky_solve_helper"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_grouped_mm", "_int_mm", "_scaled_mm"),
    *("_standard_gamma", "_dirichlet_grad", "_sparse_addmm", "_sparse_mm", "_sparse_sum", "_to_dense", "_coalesce"),
    *("_nested_tensor_from_mask", "__lshift__", "__rshift__", "_unsafe_masked_index", "_amp_foreach_non_finite"),
)
_TEXT_ARGUMENTS = (
    *("approximate", "reduce", "rounding_mode", "mode", "UPLO", "norm", "driver", "side", "ord", "padding"),
    *("indexing", "interpolation", "equation", "api_name", "assert_msg"),
)
_NO_REDUCTION = 0


def portable(op: Op, device: str) -> Op:
    """The op as a replay runs it. Raises BadInput if it may not run, or cannot run here."""
    if op.op == LEAF:
        return op
    if op.op in (BACKWARD, GRAD, FUNCTION, UPDATE):
        if len(op.args) != 3 or not all(isinstance(each, list) for each in op.args):
            raise ValueError(f"{op.op} has the wrong arguments")
        body = op.body and op.body.model_copy(update={"ops": [portable(inner, device) for inner in op.body.ops]})
        return op.model_copy(update={"body": body})
    known = aten.overload(op.op)
    if known is not None and (rewrite := _REWRITES.get(known._schema.name.removeprefix("aten::"))):
        named = {argument.name: value for argument, value in aten.bound(known, op.args, op.kwargs)}
        name, args, kwargs = rewrite(named)
        op = op.model_copy(update={"op": f"aten::{name}", "args": args, "kwargs": kwargs, "results": op.results[:1]})
    _check(op.op, torch.device(device).type.upper())
    if op.kwargs and "pin_memory" in op.kwargs:
        op = op.model_copy(update={"kwargs": op.kwargs | {"pin_memory": None}})
    return op


@cache
def _check(name: str, device: str) -> None:
    known = aten.overload(name)
    if known is None or not _is_allowed(known):
        raise BadInput(
            f"The capture holds the op {name!r:.80}, which nanhunt does not run: only PyTorch's own tensor ops are.",
            "Use nanhunt.restore to put the step back into your own code, with plain PyTorch in the place of that op.",
        )
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(known.name(), device):
        raise BadInput(
            f"The captured op {name} does not run on the {device}.", "Use the kind of device that you trained on."
        )


def _is_allowed(op: torch._ops.OpOverload) -> bool:
    name = op._schema.name.removeprefix("aten::")
    if not torch._C._dispatch_has_kernel(op.name()):  # TorchScript's builtins, such as save and print
        return False
    if name in ("set", "set_", "set_data") or (name.startswith("_") and not name.startswith(_PRIVATE)):
        return False
    return all("str" not in str(each.type) or each.name in _TEXT_ARGUMENTS for each in op._schema.arguments)


Rewritten = tuple[str, list[Any], dict[str, Any] | None]


def _reshape(named: dict[str, Any]) -> Rewritten:
    """The strides that made a view possible belong to the device and layout of the run that was recorded."""
    if "dtype" in named:
        return "view.dtype", [named["self"], named["dtype"]], None
    return "reshape", [named["self"], named["size"]], None


def _attention(named: dict[str, Any]) -> Rewritten:
    mask = named.get("attn_mask") or named.get("attn_bias")
    args = [named["query"], named["key"], named["value"], mask, named["dropout_p"] or 0.0, bool(named["is_causal"])]
    return "scaled_dot_product_attention", args, {"scale": named["scale"], "enable_gqa": True}


def _softmax(name: str) -> Callable[[dict[str, Any]], Rewritten]:
    return lambda named: (name, [named["self"], named["dim"], *[torch.float32] * bool(named["half_to_float"])], None)


def _batch_norm(named: dict[str, Any]) -> Rewritten:
    return "native_batch_norm", list(named.values()), None


def _ctc_loss(named: dict[str, Any]) -> Rewritten:
    """Only the public op acts on zero_infinity going forward."""
    operands = [named[name] for name in ("log_probs", "targets", "input_lengths", "target_lengths")]
    name = "ctc_loss.IntList" if isinstance(named["input_lengths"], list) else "ctc_loss.Tensor"
    return name, [*operands, named["blank"] or 0, _NO_REDUCTION, bool(named["zero_infinity"])], None


_REWRITES: dict[str, Callable[[dict[str, Any]], Rewritten]] = {
    "view": _reshape,
    "_unsafe_view": _reshape,
    "_reshape_alias": _reshape,
    "_unsafe_index": lambda named: ("index.Tensor", list(named.values()), None),
    "_softmax": _softmax("softmax.int"),
    "_log_softmax": _softmax("log_softmax.int"),
    "_fused_rms_norm": lambda named: ("rms_norm", list(named.values()), None),
    "_ctc_loss": _ctc_loss,
    "_cudnn_ctc_loss": _ctc_loss,
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
}
