"""Results on stdout, progress on stderr."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import wraps
from typing import Any

from fairdraw.progress import Progress, Report, silent

_LOG_INTERVAL_SECONDS = 30
_OUTPUTS = ("out", "plot", "trajectory")


def _finite(value: Any) -> Any:
    """JSON has no infinity, so an unbounded figure is null."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(as_json: bool, fields: Mapping[str, Any], sentence: str) -> None:
    print(json.dumps(_finite(fields), default=str) if as_json else sentence, flush=True)


def claiming(command: Callable[..., None]) -> Callable[..., None]:
    """The command, refused while another one is writing any of its outputs."""

    @wraps(command)
    def run(**options: Any) -> None:
        from fairdraw.files.atomic import claimed

        with ExitStack() as claims:
            # Of a launcher's processes, only the first writes.
            for name in _OUTPUTS if os.environ.get("RANK", "0") == "0" else ():
                if options.get(name):
                    claims.enter_context(claimed(options[name]))
            command(**options)

    return run


@contextmanager
def shared_work() -> Iterator[Report]:
    """As `progress_bar`, for work that a launcher's processes share. Only their leader speaks."""
    from fairdraw.training.team import joined

    with joined() as team:
        if team.leads:
            with progress_bar() as report:
                yield report
        else:
            logging.getLogger("fairdraw").setLevel(logging.ERROR)
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):  # noqa: PTH123
                yield silent
    if not team.leads:
        raise SystemExit


@contextmanager
def progress_bar() -> Iterator[Report]:
    """A bar with the time left on a terminal; in a log, a line now and then."""
    from rich import console, progress

    terminal = console.Console(stderr=True)
    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        "left  {task.fields[note]}",
        console=terminal,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not terminal.is_terminal,
    )
    logged = time.monotonic()

    def report(now: Progress) -> None:
        nonlocal logged
        if not bar.tasks or bar.tasks[0].description != now.task:
            for finished in bar.task_ids:
                bar.remove_task(finished)
            bar.add_task(now.task, total=1, note="")
        task = bar.tasks[0]
        bar.update(task.id, completed=now.done, note=now.note)
        if bar.disable and time.monotonic() - logged > _LOG_INTERVAL_SECONDS:
            logged = time.monotonic()
            left = f"{task.time_remaining or 0:.0f} s left"
            print(f"{now.task}: {now.done:.0%}, {left}. {now.note}", file=sys.stderr)

    try:
        with bar:
            yield report
    except KeyboardInterrupt as stop:
        print(f"Stopped. {stop}", file=sys.stderr)
        raise
