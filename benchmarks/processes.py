"""The command as a whole process."""

import os
import subprocess
import sys
import time
from pathlib import Path

FAIRDRAW = Path(sys.executable).with_name("fairdraw")


def run(*arguments):
    """Its seconds and peak megabytes. A child's peak starts from its parent's, so keep that low."""
    return measure(FAIRDRAW, *arguments)[:2]


def measure(*command, **environment):
    """Any program's seconds, peak megabytes and output."""
    started, command = time.perf_counter(), [*map(str, command)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output
