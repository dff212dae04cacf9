"""What the tests share. They run against the installed wheel."""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

MIB = 2**20
HERE = Path(__file__).parent
COMMAND = Path(sys.executable).with_name("millpond")


def python(*arguments, under=(), timeout=120):
    """Runs a new interpreter, which can import the tests."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))}
    command = [*under, sys.executable, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def apart(function, *arguments, **options):
    """Calls a module's function in a new interpreter."""
    call = f"import {function.__module__} as tests; tests.{function.__name__}(*{arguments!r})"
    return python("-c", call, **options)


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"the condition at line {condition.__code__.co_firstlineno} never held")
        gc.collect()
        time.sleep(0.02)


def count(folder):
    return len(os.listdir(f"/proc/self/{folder}"))


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
