"""Running a trainer in a run folder: progress, checkpoints, previews and a clean stop."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairdraw.progress import Progress, Report
from fairdraw.training import team
from fairdraw.training.loop import Trainer
from fairdraw.training.run import Run

_LONGEST_UNSAVED_SECONDS = 300
_SHORTEST_SAVING_INTERVAL = 30


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or termination request into an event; a second acts as usual."""
    requested = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        requested.set()
        restore()

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()


def recent_loss(losses: list[float]) -> float:
    """The mean over the last tenth of the steps, at most 100."""
    recent = [x for x in losses[-min(100, 1 + len(losses) // 10) :] if math.isfinite(x)]
    return sum(recent) / len(recent) if recent else math.nan


def supervise(
    trainer: Trainer,
    run: Run,
    description: Mapping[str, Any],
    report: Report,
    preview: Callable[[Path], None] = lambda path: None,
) -> None:
    """Train to the end of the plan, saving and calling `preview` with a .png path on the way.

    Raises KeyboardInterrupt, once the current step is saved, if asked to stop.
    """
    saved_seconds, saved_share, helpers = trainer.seconds, 0.0, team.current()
    with _stop_requests() as stop:
        if helpers.leads and not trainer.step:
            run.save(description, trainer.state())  # from here on, any kill can be resumed
        for update in trainer.updates():
            note = f"step {update.step}, loss {recent_loss(trainer.losses):.4f}"
            report(Progress("Training", update.share_done, note))
            waited = update.seconds - saved_seconds
            due = waited > _LONGEST_UNSAVED_SECONDS or (
                waited > _SHORTEST_SAVING_INTERVAL and update.share_done - saved_share > 0.1
            )
            stopping = any(helpers.gather(stop.is_set()))
            if not (due or update.share_done == 1 or stopping):
                continue
            if helpers.leads:
                run.save(description, trainer.state())
            saved_seconds, saved_share = update.seconds, update.share_done
            if stopping:
                helpers.gather(None)  # a launcher kills all processes once one has ended
                raise KeyboardInterrupt(
                    f"Saved step {update.step} in {run.folder}. Continue with --resume."
                )
            if helpers.leads:
                with team.alone():
                    preview(run.preview_path(update.step))
        if stop.is_set():
            raise KeyboardInterrupt(f"Training is complete and saved in {run.folder}.")
