"""The entry point: the list of commands, and how failures end."""

import io
import logging
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from fairdraw.cli import diffusion, inference, labs, language, sampling, serving, tuning, watermark
from fairdraw.cli.output import claiming
from fairdraw.errors import UserError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    diffusion.demo,
    diffusion.train,
    sampling.sample,
    sampling.invert,
    diffusion.calibrate,
    diffusion.evaluate,
    diffusion.export,
    language.generate,
    tuning.tune,
    tuning.merge,
    watermark.keygen,
    watermark.detect,
    inference.predict,
    inference.estimate,
    inference.plan,
    inference.conformal,
    serving.serve,
    serving.explore,
):
    app.command()(claiming(command))
app.add_typer(labs.app, name="lab")


def _show_version(asked: bool) -> None:
    if asked:
        print(import_module("importlib.metadata").version("fairdraw"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Generative models you can check."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time: the progress bar swaps it, to print above itself.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    """Exit with 2 on a user's mistake, 1 if the system fails us, and 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a locale's own may not hold users' text
    # As Ctrl-C does, a request to end lets temporary files be deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = logging.getLogger("fairdraw")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="fairdraw")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        wrong_path = PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError
        sys.exit(2 if isinstance(error, UserError | wrong_path) else 1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which may not be imported
            raise
        remedy = "Choose a smaller model or --batch-size, free the GPU, or pass --device cpu."
        sys.exit(f"Error: The GPU ran out of memory. {remedy}")
