"""Explain an upload with no model in it. Most often, weights were saved without the graph."""

import re
from collections.abc import Mapping
from pathlib import Path

from nanhunt.errors import BadInput
from nanhunt.upload.kinds import SAVE_A_MODEL, Kind
from nanhunt.upload.pickles import scan_torch_file
from nanhunt.upload.wording import listed, parsing, quoted, shown

_WEIGHT_NAME = r"(.*[._])?(weight|bias|running_mean|state_dict)(_\w+)?"
_TENSOR_PARTS = r"torch\._\w+\.\w+|torch\.\w+|torch\.storage\.\w+|collections\.\w+|numpy\..+|_codecs\.encode"
_HEADER_BYTES = 1 << 16


def no_model(files: Mapping[Path, Kind]) -> BadInput:
    for path, kind in files.items():
        if description := _describe(path, kind):
            return BadInput(f"{shown(path.name)} {description}.", SAVE_A_MODEL)
    return BadInput(
        f"There is no model among the files: {listed(shown(path.name) for path in files)}. "
        "A batch, a state_dict or a checkpoint holds only tensors, and no graph to run.",
        SAVE_A_MODEL,
    )


def _describe(path: Path, kind: Kind) -> str | None:
    name = shown(path.name)
    only_weights = "is a state_dict or checkpoint: it holds only weights, and no graph to run"
    if kind == "safetensors":
        with path.open("rb") as file:
            return only_weights if re.search(rb'[."](weight|bias)"', file.read(_HEADER_BYTES)) else None
    if kind != "pt":
        return None
    with parsing(name, "a torch.save file"), path.open("rb") as file:
        contents = scan_torch_file(name, file)
    if "_modules" in contents.strings:
        return "is a pickled nn.Module, from torch.save(model): loading it would run code, and need the model's source"
    if any(re.fullmatch(_WEIGHT_NAME, string) for string in contents.strings if len(string) < 200):
        return only_weights
    if foreign := sorted(each for each in contents.callables if not re.fullmatch(_TENSOR_PARTS, each)):
        return f"holds a pickled Python object ({quoted(foreign[0])}), not a model with a graph"
    return None
