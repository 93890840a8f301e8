"""CUDA graphs. A pass of small kernels takes Python longer to start than a GPU to run."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_MOST_GRAPHS = 16
_RECORDING = threading.Lock()


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """PyTorch wants work rehearsed and recorded apart from the default stream."""
    return torch.cuda.Stream(device)


def spare_rows(count: int) -> int:
    """Under 128 rows of padding, which leave few sizes: each is a graph of its own."""
    return (1 << (count - 1).bit_length()) - count if count < 128 else -count % 128


class Replayed(Generic[Result]):
    """`work`, which is recorded once inputs of the same shapes have come more than `after` times.

    It takes tensors or None, the first a tensor, and off CUDA it is just called. It must not wait
    for the device or copy from the host, and all else that it uses must stay where it is. The next
    call may overwrite a result.
    """

    def __init__(self, work: Callable[..., Result], after: int = 1) -> None:
        self._work, self._after = work, after
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any], Result]] = {}

    def __call__(self, *inputs: Any) -> Result:
        if not inputs[0].is_cuda:
            return self._work(*inputs)
        key = tuple(each if each is None else (each.shape, each.dtype) for each in inputs)
        self._calls[key] += 1
        with torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                if self._calls[key] < self._after or len(self._graphs) == _MOST_GRAPHS:
                    return self._work(*inputs)
                with _RECORDING:
                    if self._calls[key] == self._after:
                        return self._rehearse(inputs)
                    self._graphs[key] = self._record(inputs)
            graph, places, result = self._graphs[key]
            for place, given in zip(places, inputs, strict=True):
                if given is not None:
                    place.copy_(given)
            graph.replay()
        return result

    def forget(self) -> None:
        """For when something that the work uses has moved."""
        self._calls.clear()
        self._graphs.clear()

    def _rehearse(self, inputs: Sequence[Tensor | None]) -> Result:
        side, usual = _side_stream(torch.cuda.current_device()), torch.cuda.current_stream()
        side.wait_stream(usual)
        with torch.cuda.stream(side):
            result = self._work(*inputs)
        usual.wait_stream(side)
        return result

    def _record(self, inputs: Sequence[Any]) -> tuple[torch.cuda.CUDAGraph, list[Any], Result]:
        places = [each if each is None else each.clone() for each in inputs]
        pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
        graph, side = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph meanwhile would spoil the recording
        try:
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                return graph, places, self._work(*places)
        finally:
            if collecting:
                gc.enable()
