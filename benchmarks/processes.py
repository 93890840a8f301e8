"""The command as a whole process."""

import os
import subprocess
import sys
import time
from pathlib import Path


def run(*arguments):
    """Its seconds and peak megabytes. A child's peak starts from its parent's, so keep that low."""
    command = [Path(sys.executable).with_name("fairdraw"), *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6
