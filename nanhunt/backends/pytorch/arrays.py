"""Between NumPy and PyTorch."""

from functools import cache

import ml_dtypes
import numpy as np
import torch

from nanhunt.batch.model import Array


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def to_array(tensor: torch.Tensor) -> Array:
    """Shares memory with the tensor where it can."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_nested:
        tensor = tensor.to_padded_tensor(0.0)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_tensor(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """Always a copy, since a model may write to what it is given."""
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
