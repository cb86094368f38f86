"""Files from torch.save, through PyTorch's restricted loader."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

from nanhunt.batch.entries import Entries, flatten
from nanhunt.errors import BadInput
from nanhunt.upload.limits import check_batch_size
from nanhunt.upload.pickles import scan_torch_file
from nanhunt.upload.wording import parsing, quoted

# Narrower than the loader's own list, on which bytearray(n) and others allocate whatever the file asks for.
_ALLOWED = re.compile(
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|sparse_tensor)|torch\.(\w+Storage|Size|device)"
    r"|torch\.storage\.UntypedStorage|torch\.serialization\._get_layout|torch\.(b?float|u?int|complex|bool)\w*"
    r"|collections\.OrderedDict|_codecs\.encode|(builtins|__builtin__)\.(set|complex)"
)


def read_pt(path: Path, name: str) -> Entries:
    with parsing(name, "a torch.save file"), path.open("rb") as file:
        return Entries(tuple(flatten(load_pt(file, name), name)))


def load_pt(file: IO[bytes], name: str) -> Any:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_batch_size(name, sum(member.file_size for member in archive.infolist()))
    file.seek(0)
    contents = scan_torch_file(name, file)
    if contents.protocol > 3:
        raise BadInput(
            f"{name} uses pickle protocol {contents.protocol}, which PyTorch cannot load without the risk of running code.",
            "Save it again without pickle_protocol.",
        )
    if foreign := sorted(each for each in contents.callables if not _ALLOWED.fullmatch(each)):
        raise BadInput(
            f"{name} holds a pickled Python object ({quoted(foreign[0])}), "
            "which nanhunt does not load because that can run code.",
            "Save only tensors, in plain dicts, lists and tuples: torch.save({'x': x}, 'batch.pt').",
        )
    import torch

    file.seek(0)
    with warnings.catch_warnings(action="ignore"), torch.sparse.check_sparse_tensor_invariants():
        return torch.load(file, map_location="cpu", weights_only=True)
