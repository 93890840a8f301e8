"""The processes that share one command, as `torchrun` or `accelerate launch` starts them.

Work is shared only inside `joined`. Elsewhere a process is a team of one, so that a program which
spreads its own work is left alone. A team of one needs no torch.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_LAUNCHED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The others wait while the leader reads data or draws previews. A process that dies ends the wait.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Team:
    """The leader alone writes. Every process must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return not self.rank

    def gather(self, own: Result) -> list[Result]:
        """Every process's value."""
        values = [own] * self.size
        if self.size > 1:
            from torch import distributed

            distributed.all_gather_object(values, own)
        return values

    def from_leader(self, own: Result) -> Result:
        return self.gather(own)[0]

    def spread(self, jobs: Sequence[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
        """Each job is done once, and every process gets all results in order, a round at a time."""
        for start in range(self.rank, len(jobs) + self.rank, self.size):
            for done in self.gather([work(job) for job in jobs[start : start + 1]]):
                yield from done

    def add_up(self, *tensors: Any) -> None:
        """Replace each tensor by its sum over the processes."""
        for tensor in tensors if self.size > 1 else ():
            from torch import distributed

            distributed.all_reduce(tensor)


_ALONE = Team()
_current = ContextVar("team", default=_ALONE)


def current() -> Team:
    return _current.get()


@contextmanager
def _working_as(team: Team) -> Iterator[Team]:
    token = _current.set(team)
    try:
        yield team
    finally:
        _current.reset(token)


def alone() -> Any:
    """A context for work that one process does without the others."""
    return _working_as(_ALONE)


@contextmanager
def joined() -> Iterator[Team]:
    """Share `train`, `tune`, `sample` and `generate_table` with the launcher's other processes."""
    if not all(name in os.environ for name in _LAUNCHED) or os.environ["WORLD_SIZE"] == "1":
        yield _ALONE
        return
    import torch
    from torch import distributed

    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if starts := not distributed.is_initialized():
        # NCCL refuses processes that share a GPU.
        has_own = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        backend = "cpu:gloo,cuda:nccl" if has_own and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(backend, timeout=_PATIENCE)
    with _working_as(Team(distributed.get_rank(), distributed.get_world_size())) as team:
        yield team
    if starts:
        team.gather(None)
        distributed.destroy_process_group()
