"""A Llama checkpoint's matrices as PyTorch tensors."""

import torch
from torch import Tensor

from fairdraw.language.llama_weights import LlamaWeights, Stack

_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ROWS_READ_AT_ONCE = 4096


def read_matrix(
    stored: LlamaWeights,
    stack: Stack,
    dtype: torch.dtype,
    multiple: int = 1,
    device: torch.device | None = None,
) -> Tensor:
    """The stack as one matrix no wider than `dtype`, with zero rows up to a multiple."""
    parts, height = stored.matrices(stack), sum(stack.heights.values())
    if dtype == torch.float32 and len(stored.types) == 1:
        dtype = _TYPES[parts[0].dtype]
    matrix = torch.zeros(height + -height % multiple, stack.depth, dtype=dtype, device=device)
    top = 0
    for part in parts:
        for start in range(0, part.shape[0], _ROWS_READ_AT_ONCE):
            rows = torch.from_numpy(part.read(start, start + _ROWS_READ_AT_ONCE))
            matrix[top : (top := top + len(rows))] = rows.view(_TYPES[part.dtype])
    return matrix
