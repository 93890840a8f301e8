"""Setting up a process in which kernels and PyTorch take turns: its allocator and threads."""

import ctypes
import platform

import numba
import torch

if platform.libc_ver()[0] == "glibc":
    # By default freed activations go back to the system and are faulted in again by the next
    # layer, which costs a fifth of a pass. The options are those of mallopt(3).
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 512 << 20)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)


def match_threads() -> int:
    """Let `torch.set_num_threads` govern the kernels too."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Numba and PyTorch can share one OpenMP runtime, whose default Numba resets as it starts.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return numba.get_num_threads()
