"""Snippets that carry a repair over to the user's own PyTorch code."""

from nanhunt.graph.edits import Widen
from nanhunt.graph.model import Graph

EDITING_WEIGHTS = """\
state = torch.load("checkpoint.pt")
for name in {names!r}:
    value = state[name].float().numpy()
    {change}
    state[name].copy_(torch.from_numpy(value))"""
_WRAPPER = """\
# After model.half(). This widens whole modules, which is coarser than the repaired model; it was not run.
WIDE = {modules!r}


def cast_inputs(dtype):
    cast = lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x
    return lambda _, args, kwargs: (tuple(map(cast, args)), {{key: cast(x) for key, x in kwargs.items()}})


for name, module in model.named_modules():
    own = [x for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)) if x.is_floating_point()]
    if name in WIDE:
        for x in own:
            x.data = x.data.to(torch.{dtype})
    if own or name in WIDE:
        module.register_forward_pre_hook(cast_inputs(own[0].dtype if own else torch.{dtype}), with_kwargs=True)"""
_UNDER_AUTOCAST = """\
# In the forward of {modules!r}; this was not run.
with torch.autocast("cuda", enabled=False):
    x = x.float()
    ...  # the ops listed above"""


def wrap_modules(graph: Graph, widening: Widen) -> dict[str, str]:
    modules = list(dict.fromkeys(site.module for site in graph.sites if site.id in widening.sites and site.module))
    template = _UNDER_AUTOCAST if widening.autocast else _WRAPPER
    return {"PyTorch": template.format(dtype=widening.dtype, modules=modules)} if modules else {}
