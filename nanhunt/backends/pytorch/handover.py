"""How to keep a set of sites wide in the user's own PyTorch code."""

from nanhunt.graph.edits import Widen
from nanhunt.graph.model import Graph

_WRAPPER = """\
# Runs whole modules wide, which is coarser than the repaired model and was not run.
def keep_wide(module, dtype=torch.{dtype}):
    module.to(dtype)
    forward = module.forward

    def wide_forward(*args, **kwargs):
        widen = lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x
        with torch.autocast("cuda", enabled=False):
            return forward(*map(widen, args), **{{name: widen(x) for name, x in kwargs.items()}})

    module.forward = wide_forward  # cast the result back where it enters a narrow layer


for name in {modules!r}:
    keep_wide(model.get_submodule(name))"""


def wrap_modules(graph: Graph, widening: Widen) -> dict[str, str]:
    modules = list(dict.fromkeys(site.module for site in graph.sites if site.id in widening.sites and site.module))
    return {"PyTorch": _WRAPPER.format(dtype=widening.dtype, modules=modules)} if modules else {}
