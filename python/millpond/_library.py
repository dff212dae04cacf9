"""Where the wheel's `libmillpond.so` and command are."""

import os
from pathlib import Path


def command_path() -> str:
    from importlib.metadata import files

    return next(str(file.locate()) for file in files("millpond") or () if file.name == "millpond")


def library_path() -> str:
    """A path of the preload library, for the `LD_PRELOAD` of a process that has yet to start."""
    path = str(Path(__file__).resolve().with_name("libmillpond.so"))
    if not set(path) & set(" :$"):
        return path
    # The loader cannot take this path. The command keeps a copy where it can.
    import subprocess

    return os.fsdecode(subprocess.check_output([command_path(), "lib"]).removesuffix(b"\n"))
