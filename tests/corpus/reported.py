"""Failures rebuilt from public bug reports. Each keeps its report's cause, in a small network of its own."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import block, case
from tests.corpus.graphs import HALF, export_both, onnx_case, pair
from tests.corpus.parts import NAN, WIDTH, Host, Supervised, samples
from tests.corpus.text import graph

IGNORED = -100


class BoxOverlap(nn.Module):
    """Boxes with one centre, whose sides are a multiple of the anchor's."""

    def terms(self, h):
        width, height = h.tanh().exp().chunk(2, -1)
        shared = width.clamp(max=1) * height.clamp(max=1)
        return 1 - shared / (width * height + 1 - shared), 0.4 * (torch.atan(width / height) - torch.pi / 4) ** 2

    def forward(self, h):
        miss, skew = self.terms(h)
        with torch.no_grad():
            balance = skew / (miss + skew)
        return (miss + balance * skew).repeat(1, 2)

    def stable(self, h):
        miss, skew = self.terms(h)
        return (miss + (skew / (miss + skew + 1e-9)).detach() * skew).repeat(1, 2)


@case("trace", "forward", ops="div", place="block", line="balance = skew /", rows=(1, 4))
def ciou_weight_of_a_perfect_box():
    """The 0/0 is made with gradients off. https://github.com/ultralytics/yolov5/issues/541"""
    return Host(BoxOverlap()), {"x": samples(0, (1, 4))}


class Aspect(nn.Module):
    def forward(self, h, labels):
        width, height = h.exp().chunk(2, -1)
        slope = width / (height * labels)
        return (slope.atan() - 0.7).square()[labels > 0].mean()

    def stable(self, h, labels):
        width, height = h.exp().chunk(2, -1)
        return (torch.atan2(width, height * labels) - 0.7).square()[labels > 0].mean()


@case("script", "forward", ops="div", place="criterion", line="slope = width /", rows=(3,), exact=True)
def flat_box_is_masked_after_its_aspect_ratio():
    """The loss leaves the box out, but autograd does not. https://github.com/Zzh-tju/DIoU-pytorch-detectron/issues/19"""
    heights = torch.rand(6, 4) + 0.5
    heights[3, 2] = 0
    return Supervised(Aspect()), {"x": samples(), "labels": heights}


class MultiScaleSimilarity(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("importance", torch.tensor([0.4, 0.6]))

    def structure(self, h, labels):
        scores = []
        for size in (1, 2):
            a, b = (F.avg_pool1d(signal.unsqueeze(1), size).squeeze(1) for signal in (h, labels))
            a, b = a - a.mean(-1, keepdim=True), b - b.mean(-1, keepdim=True)
            scores.append((2 * (a * b).mean(-1) + 1e-3) / ((a * a + b * b).mean(-1) + 1e-3))
        return torch.stack(scores, -1)

    def forward(self, h, labels):
        return 1 - (self.structure(h, labels) ** self.importance).prod(-1).mean()

    def stable(self, h, labels):
        return 1 - (self.structure(h, labels).clamp_min(1e-6) ** self.importance).prod(-1).mean()


@case("export", "forward", ops="pow", place="criterion", line="** self.importance", rows=(2,))
def ms_ssim_of_an_inverted_signal():
    """A negative covariance meets a fractional power. https://github.com/VainF/pytorch-msssim/issues/7"""
    model, x = Supervised(MultiScaleSimilarity()), samples()
    labels = model.stem(x).detach() + 0.05 * samples()
    labels[2] *= -1
    return model, {"x": x, "labels": labels}


@block("script", "backward", scale=0, rows=(0, 3), ops="pow", line="torch.pow(light", exact=True)
class LabLightnessOfBlack(nn.Module):
    """The cube root is on the side that is not chosen. https://github.com/kornia/kornia/pull/900"""

    def forward(self, h):
        light = h.abs()
        root = torch.pow(light, 1 / 3)
        return 1.16 * torch.where(light > 0.008856, root, 7.787 * light + 4 / 29) - 0.16

    def stable(self, h):
        light = h.abs()
        return 1.16 * torch.where(light > 0.008856, light.clamp_min(0.008856) ** (1 / 3), 7.787 * light + 4 / 29) - 0.16


@block("trace", "forward", scale=0, rows=(5,), ops="div", line="depth = travelled /")
class DisparityOfAnEmptyRay(nn.Module):
    """The floor comes after the 0/0, and keeps the NaN. https://github.com/yenchenlin/nerf-pytorch/issues/28"""

    def march(self, h):
        density = F.relu(h)
        stopped = (1 - torch.exp(-density)) * torch.exp(density - density.cumsum(-1))
        return (stopped * torch.linspace(2, 6, WIDTH)).sum(-1, keepdim=True), stopped.sum(-1, keepdim=True)

    def forward(self, h):
        travelled, opacity = self.march(h)
        depth = travelled / opacity
        return h + 1 / torch.maximum(depth, torch.full_like(depth, 0.01))

    def stable(self, h):
        travelled, opacity = self.march(h)
        return h + 1 / (travelled / opacity.clamp_min(1e-10)).clamp_min(0.01)


class TwoTasks(nn.Module):
    def forward(self, h, labels):
        shape = F.cross_entropy(h[:, :4], labels[:, 0], ignore_index=IGNORED)
        colour = F.cross_entropy(h[:, 4:], labels[:, 1], ignore_index=IGNORED)
        return shape + colour

    def stable(self, h, labels):
        losses = F.cross_entropy(h.view(-1, 2, 4).mT, labels, ignore_index=IGNORED, reduction="none")
        return (losses.sum(0) / (labels != IGNORED).sum(0).clamp_min(1)).sum()


@case("export", "forward", ops="cross_entropy_loss nll_loss nll_loss_forward", place="criterion", line="colour =")
def one_task_has_only_ignored_labels():
    """A mean over no labels. https://github.com/pytorch/pytorch/issues/70348"""
    labels = torch.randint(4, (6, 2))
    labels[1, 0] = labels[:, 1] = IGNORED
    return Supervised(TwoTasks()), {"x": samples(), "labels": labels}


class Transcript(nn.Module):
    def __init__(self):
        super().__init__()
        self.ctc = nn.CTCLoss()

    def forward(self, h, labels):
        frames = torch.full([h.size(0)], h.size(1), dtype=torch.long)
        return self.ctc(h.log_softmax(-1).transpose(0, 1), labels, frames, (labels > 0).sum(-1))


@case("script", "forward", ops="ctc_loss", place="criterion.ctc", line="self.ctc(", rows=(4,))
def ctc_transcript_outlasts_its_audio():
    """Four frames cannot spell five letters. https://github.com/wenet-e2e/wenet/pull/2299"""
    model, twin = Supervised(Transcript()), Supervised(Transcript())
    twin.load_state_dict(model.state_dict())
    twin.criterion.ctc.zero_infinity = True
    labels = F.pad(torch.randint(1, WIDTH, (6, 2)), (0, 3))
    labels[4] = torch.arange(1, 6)
    return model, {"x": samples(shape=(4, WIDTH)), "labels": labels}, twin


class PolicyGradient(nn.Module):
    def forward(self, h, labels):
        advantage = (labels - labels.mean()) / (labels.std() + 1e-8)
        return 0.1 * h.square().mean() - (h.log_softmax(-1)[:, 0] * advantage).mean()


class SingleStepPolicyGradient(PolicyGradient):
    def stable(self, h, labels):
        return 0.1 * h.square().mean()  # a lone step equals the mean, so it has no advantage


@case("trace", "forward", ops="std", place="criterion", line="labels.std()")
def last_minibatch_holds_one_step():
    """The unbiased deviation of one value. https://github.com/jolibrain/wheatley/pull/93"""
    return Supervised(SingleStepPolicyGradient()), {"x": samples()[:1], "labels": torch.rand(1)}


@case("export", "input", place="labels", rows=(3,))
def one_missing_reward_spoils_every_advantage():
    """The batch's statistics spread it. https://github.com/Tencent-Hunyuan/UniRL/issues/330"""
    return Supervised(PolicyGradient()), {"x": samples(), "labels": torch.rand(6).index_fill(0, torch.tensor(3), NAN)}


@block("script", "backward", scale=1, ops="logsumexp", line="torch.logsumexp", exact=True)
class LatticeWithUnreachedStates(nn.Module):
    """States out of reach sum only -inf, and the score is finite. https://github.com/pytorch/pytorch/issues/31829"""

    def walk(self, h, never: float):
        reach = F.pad(h[:, :1], (0, 3), value=never)
        for frame in range(1, h.size(1) - 3):
            moves = torch.stack([reach, F.pad(reach[:, :-1], (1, 0), value=never)])
            reach = torch.logsumexp(moves, 0) + h[:, frame : frame + 4]
        return h + reach[:, -1:]

    def forward(self, h):
        return self.walk(h, -torch.inf)

    def stable(self, h):
        return self.walk(h, -1e30)


@case("export", "forward", ops="div", place="block", line="F.normalize", rows=(2,), **HALF | {"exact": False})
def normalize_loses_its_epsilon_in_half():
    """The default 1e-12 rounds to 0. https://github.com/pytorch/pytorch/issues/32137"""

    class UnitLength(nn.Module):
        def forward(self, h):
            return F.normalize(h, dim=-1)

    return Host(UnitLength()), {"x": samples(0, (2,))}


class Heading(nn.Module):
    def forward(self, h):
        return torch.atan2(h, h.flip(-1))

    def stable(self, h):
        return torch.atan2(h, h.flip(-1) + 1e-12)


@onnx_case("forward", ops="Div", place="block", rows=(1,))
def onnx_atan2_at_the_origin():
    """PyTorch gives 0, but the exporter divides. https://github.com/microsoft/onnxruntime/issues/19003"""
    return export_both(Heading(), {"x": samples(0, (1,))}, dynamo=False, opset_version=17)


@onnx_case("forward", ops="MeanVarianceNormalization", place="standard", rows=(4,))
def onnx_mean_variance_normalization_of_zeros():
    """The CPU kernel has no epsilon. https://github.com/microsoft/onnxruntime/issues/10228"""
    faulty = "standard = MeanVarianceNormalization<axes=[1]>(h)"
    stable = "standard = LayerNormalization<epsilon=1e-12>(h, gain)"
    constants = "float[8] gain = {1, 1, 1, 1, 1, 1, 1, 1}"
    return pair(faulty, stable, {"x": samples(0, (4,))}, "{}  z = Tanh(standard)", constants=constants)


@onnx_case("forward", ops="Sqrt", place="deviation", rows=(2,))
def onnx_one_pass_variance_rounds_below_zero():
    """A layer norm's arithmetic, as nodes. https://github.com/microsoft/onnxruntime/issues/21935"""
    around = """v = Add(h, level)  mean = ReduceMean<axes=[1]>(v)  centred = Sub(v, mean)  {}
        padded = Add(variance, epsilon)  deviation = Sqrt(padded)  z = Div(centred, deviation)"""
    faulty = (
        "squares = Mul(v, v)  power = ReduceMean<axes=[1]>(squares)  m2 = Mul(mean, mean)  variance = Sub(power, m2)"
    )
    stable = "squares = Mul(centred, centred)  variance = ReduceMean<axes=[1]>(squares)"
    batch = {"x": samples(0.01, (2,)), "level": torch.zeros(6, 1).index_fill(0, torch.tensor(2), 1234)}
    return pair(faulty, stable, batch, around, inputs="float[N,1] level", constants="float epsilon = {1e-5}")


@onnx_case("forward", ops="ReduceSum", place="total", rows=(0,), **HALF)
def onnx_pooled_sum_passes_the_half_limit():
    """Every term fits, and so does their mean. https://github.com/tinygrad/tinygrad/issues/11705"""
    body = """wide = MatMul(h, w_wide)  size = Abs(wide)  total = ReduceSum(size, last)  mean = Div(total, count)
        z = Sub(h, mean)"""
    details = {"weights": "float[8,512] w_wide", "constants": "int64[1] last = {1}, float count = {512}"}
    return graph(body, **details), {"x": samples(600, (0,))}


@onnx_case("forward", ops="Exp", place="mass", rows=(3,), exact=True)
def onnx_masked_score_dwarfs_the_softmax_shift():
    """The maximum skips masked scores, but the exp does not. https://github.com/deepmodeling/deepmd-kit/pull/5715"""
    around = """scores = Add(h, bias)  kept = Greater(mask, half)  visible = Where(kept, scores, lowest)
        peak = ReduceMax<axes=[1]>(visible)  {}  mass = Exp(shifted)  counted = Mul(mass, mask)
        total = ReduceSum(counted, last)  z = Div(counted, total)"""
    bias, mask = torch.zeros(6, WIDTH), torch.ones(6, WIDTH)
    bias[3, 7], mask[[1, 3], 6:] = 200, 0
    details = {
        "inputs": "float[N,8] bias, float[N,8] mask",
        "constants": "float half = {0.5}, float lowest = {-1e30}, int64[1] last = {1}",
    }
    batch = {"x": samples(), "bias": bias, "mask": mask}
    return pair("shifted = Sub(scores, peak)", "shifted = Sub(visible, peak)", batch, around, **details)
