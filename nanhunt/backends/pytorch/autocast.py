"""CUDA's autocast lists, applied on any device: the CPU's own lists would hide what a GPU user sees."""

import torch

from nanhunt.backends.pytorch.lowering import aten
from nanhunt.graph.model import Site

_LOWER = (
    "convolution conv1d conv2d conv3d convtbc convtranspose1d convtranspose2d convtranspose3d prelu addmm addmv addr"
    " matmul einsum mm mv linalgvecdot linear addbmm baddbmm bmm chainmatmul linalgmultidot lstmcell grucell"
    " rnntanhcell rnnrelucell lstm gru rnntanh rnnrelu scaleddotproductattention"
)
_FULL = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow square softplus layernorm"
    " nativelayernorm rmsnorm groupnorm frobeniusnorm nuclearnorm cosinesimilarity poissonnllloss cosineembeddingloss"
    " nllloss nllloss2d nlllossnd crossentropyloss hingeembeddingloss kldiv l1loss smoothl1loss huberloss mseloss"
    " marginrankingloss multilabelmarginloss softmarginloss tripletmarginloss multimarginloss"
    " binarycrossentropywithlogits dist pdist cdist renorm logsumexp upsamplenearest1d upsamplenearest2d"
    " upsamplenearest3d upsamplenearestexact1d upsamplenearestexact2d upsamplenearestexact3d upsamplelinear1d"
    " upsamplebilinear2d upsamplebilinear2daa upsampletrilinear3d upsamplebicubic2d upsamplebicubic2daa prod softmax"
    " logsoftmax cumprod cumsum linalgvectornorm linalgmatrixnorm sum norm"
)
# CUDA promotes these to their widest operand. Full precision differs from that only in being safer.
_PROMOTED = "addcdiv addcmul atan2 bilinear cross dot vdot gridsampler tensordot"
LOWERED, _RAISED = frozenset(_LOWER.split()), frozenset(f"{_FULL} {_PROMOTED}".split())


def cast_for(site: Site, dtype: torch.dtype) -> tuple[torch._ops.OpOverload, tuple[object, ...]] | None:
    """The op, and its further arguments, that autocast applies to each tensor operand of this site."""
    if site.in_place:
        return None
    if site.kind in LOWERED:
        return aten._autocast_to_reduced_precision.default, (True, True, dtype, dtype)
    if site.kind in _RAISED:
        return aten._autocast_to_full_precision.default, (True, True)
    return None
