"""`lab`: from a name and parameters to a report."""

import inspect
import os
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from fairdraw.errors import require_between, require_choice
from fairdraw.files.pages import check_page
from fairdraw.labs.report import Finding, Report

LABS = ("diffusion", "speculative", "watermark", "inference")


@dataclass(frozen=True)
class LabResult:
    findings: list[Finding]
    seconds: float


def lab(
    name: str,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    force: bool = False,
    **parameters: Any,
) -> LabResult:
    """Run one of `LABS`, and write its report to the .html file `out` if that is given.

    The `parameters` are those of `Parameters` in the lab's module. None means the default.
    """
    require_choice("The lab", name, LABS)
    require_between("--seed", seed, 0, 2**63 - 1)
    if path := None if out is None else Path(out).expanduser():
        check_page(path, force)
    module, started = import_module(f"fairdraw.labs.{name}"), time.monotonic()
    chosen = module.Parameters(**{key: x for key, x in parameters.items() if x is not None})
    module.run(report := Report(), chosen, seed)
    if path:
        report.write(
            path, module.TITLE, name, vars(chosen) | {"seed": seed}, inspect.getsource(module)
        )
    return LabResult(report.findings, time.monotonic() - started)
