"""The cause codes of a report. They are stable: a code keeps its meaning in every later release."""

from typing import NamedTuple


class Cause(NamedTuple):
    meaning: str
    rules: str  # the names of the rules that usually mend it
    advice: str = ""


# fmt: off
CAUSES = {
    "non-finite-input": Cause(
        "The batch holds NaN or Inf, and it reaches the result.", "drop-rows fill-values",
        "The model is not at fault: such samples must go before the forward pass."),
    "uninitialised-input": Cause(
        "An input looks like raw memory: subnormal numbers stand beside huge ones.", "fill-values",
        "Look for torch.empty, torch.Tensor(size) or np.empty in the data pipeline. Fresh memory on a CPU is often "
        "zero, so this tends to show only on a GPU."),
    "cast-overflow": Cause(
        "An input or a weight is finite as saved, and too large for the type that it was cast to.",
        "drop-rows fill-values replace-weights", "Normalise it before the cast, or use bfloat16."),
    "non-finite-weight": Cause(
        "A stored parameter or buffer holds NaN or Inf, and it reaches the result.", "replace-weights",
        "The damage was done before the model was saved. Go back to a sound checkpoint, and watch the training."),
    "uninitialised-weight": Cause(
        "A stored parameter or buffer looks like raw memory.", "replace-weights",
        "Look for nn.Parameter(torch.empty(...)) with no initialisation, or a key that the checkpoint lacked."),
    "negative-variance": Cause(
        "A stored variance is negative, so its square root is NaN.", "replace-weights",
        "Averaging, perturbing or quantising a whole state_dict can do this to BatchNorm's running_var."),
    "overflow": Cause(
        "An op received finite values, and its result is too large for the type. If later ops turn the Inf back into "
        "a finite number, the failure is silent: the output is merely wrong.",
        "softplus logsumexp log-space scale-first widen cap-exponent saturate"),
    "underflow": Cause(
        "Values too small for the type became 0, and the output is finite but wrong.", "widen"),
    "division-by-zero": Cause(
        "A divisor is 0. Often an epsilon that should prevent this is itself 0 in float16.",
        "widen removable-singularity nonzero-divisor"),
    "log-of-zero": Cause(
        "A log received 0, usually a probability that was rounded down.",
        "log-softmax logsigmoid log-space p-log-p positive-floor"),
    "outside-domain": Cause(
        "An operand lies where the op is undefined: a negative number under a root or a log, or ±1 and beyond for acos "
        "and atanh.", "centred-variance direct-distance two-sided-where positive-floor open-interval",
        "Just outside is rounding. Far outside is a bug further up, which a guard only hides."),
    "empty-reduction": Cause(
        "A mean was taken over nothing, or a spread over one element.", "empty-mean"),
    "fully-masked-row": Cause(
        "Every score in a row of a softmax is -inf, because a sample has nothing to attend to.",
        "empty-row finite-mask"),
    "zero-times-infinity": Cause(
        "An intended infinity, such as a mask's, was multiplied by 0.", "zero-times-infinity finite-mask"),
    "undefined-on-infinity": Cause(
        "An op made NaN of an intended infinity, as in inf - inf, or in the gradient of a factor of inf.",
        "finite-mask"),
    "non-finite-constant": Cause(
        "The model writes a constant Inf or NaN, and nothing removes it before the result.", "finite-mask",
        "A target that points at a masked class does this. If the output is meant to hold -inf, it is no fault."),
    "unmasked-missing-value": Cause(
        "The model tests a tensor for missing values, but mixes them with its own values before it masks them.",
        "fill-missing"),
    "uninitialised-memory": Cause(
        "Part of a tensor from torch.empty is read before it is written. A diagnosis fills such tensors with NaN, so "
        "that this shows in every run.", "initialise"),
    "undefined-result": Cause(
        "An op gave NaN or Inf from finite operands of ordinary size.",
        "zero-infinity keep-in-domain raise-epsilon mask-undefined"),
    "rejected-value": Cause(
        "An op raised an error over the value of an operand: a matrix that is not positive definite, a probability "
        "outside [0, 1], a constant that the type cannot hold.", "widen jitter keep-in-domain finite-mask"),
    "singular-gradient": Cause(
        "The forward value is sound, but the op's slope is infinite or undefined there. The NaN often shows in the "
        "op before it, which is the one that anomaly detection names.",
        "vector-norm root-at-zero two-sided-where open-interval jitter stop-singular-gradient"),
    "gradient-overflow": Cause(
        "The forward pass is finite, and a gradient is too large for the type.", "widen lower-loss-scale"),
    "poisoned-statistics": Cause(
        "A forward pass in training mode made BatchNorm's running statistics non-finite. Training may look sound, and "
        "evaluation gives NaN or constants.", "saturate master-weights",
        "Skipping the optimizer's step does not undo this: restore the buffers too."),
    "optimizer-epsilon": Cause(
        "The gradients are finite, but the optimizer's eps is 0 in the weights' type, so the update divides by 0.",
        "optimizer-epsilon master-weights"),
    "update-overflow": Cause(
        "The gradients are finite, but the update or the optimizer's state is too large for the type of the weights.",
        "master-weights lower-learning-rate"),
    "divergence": Cause(
        "The loss grew from step to step until something overflowed. The op that fails first is incidental.",
        "lower-learning-rate", "Warm-up, gradient clipping and normalised inputs all allow a higher rate."),
    "runtime-mismatch": Cause(
        "Two devices or runtimes were given the same operands, and their results differ by more than rounding.", "",
        "Try other versions of the library and the driver, and report the op to the runtime's makers."),
}

NOTICES = {
    "little-headroom": "A value is within a factor of 4 of the largest that its type holds.",
    "half-overflow": "A value is beyond 65504, so the model would overflow there in float16.",
    "half-epsilon": "An epsilon would be 0 in float16, or already is.",
    "near-singularity": "An operand is close to a point where the op or its slope is infinite.",
    "raw-memory": "An input looks like uninitialised memory, though the result is finite.",
    "precision-loss": "The output is over 10% from a run in a wider type, through rounding alone.",
    "rising-loss": "The loss grew over the steps that were run.",
    "mask": "An intended infinity, such as an attention mask, that reaches no result.",
    "absorbed": "An op gave Inf or NaN, and later ops removed it without harm.",
    "missing-values": "An input holds NaN or Inf, which the model removes.",
}
# fmt: on
