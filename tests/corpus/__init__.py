"""The accuracy suite: small networks that fail, or only look as if they would, each with its right answer.

A language model wrote the cases and labelled the answers, without seeing the engine or its reports. No person has
reviewed them. `judge.case_fault` checks by running each case that it fails, that its twin does not, and that its rows
are right; the phase, op, module and line rest on the label alone. A link names a public report of that kind of fault.

    upload = CASES["mish_in_place"].build(folder)
    nanhunt.diagnose(upload.model_path, upload.batch_path, **upload.options)
"""

from tests.corpus import fused, graphs, half, healthy, reported, spellings, state, unlisted
from tests.corpus.case import Case

__all__ = ["CASES"]

CASES = {
    case.name: case
    for module in (spellings, unlisted, fused, half, state, graphs, reported, healthy)
    for case in vars(module).values()
    if isinstance(case, Case)
}
