"""Where the wheel's `libmillpond.so` is."""

import os
from pathlib import Path


def library_path() -> str:
    """A path of the preload library, for the `LD_PRELOAD` of a process that has yet to start."""
    path = str(Path(__file__).resolve().with_name("libmillpond.so"))
    if not set(path) & set(" :$"):
        return path
    # The loader cannot take this path. The command keeps a copy where it can.
    import subprocess
    from importlib.metadata import files

    command = next(file.locate() for file in files("millpond") or () if file.name == "millpond")
    return os.fsdecode(subprocess.check_output([os.fspath(command), "lib"]).removesuffix(b"\n"))
