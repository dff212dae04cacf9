"""The verdict so far, from the `millpond run` that watches this process."""

import html
import json
import linecache
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._heap import NotLoadedError
from ._library import command_path


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as the command's text, and shows as its page in a notebook."""

    text: str
    html: str
    data: dict[str, Any]
    """What `--json` writes."""

    @property
    def kind(self) -> str:
        """The verdict's kind, such as "steady" or "leak"."""
        return str(self.data["verdict"]["kind"])

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 44rem; border: 0"
        options = f'sandbox="allow-scripts" title="millpond report" style="{style}"'
        return f'<iframe {options} srcdoc="{html.escape(self.html)}"></iframe>'


def _cells() -> dict[str, tuple[str, str]]:
    """The title and the text of each cell that IPython has run, by the name of its file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell.compile, "format_code_name"):
        return {}
    cells = {}
    for file in list(linecache.cache):
        # As in ("Cell", "In[3]").
        if name := shell.compile.format_code_name(file):
            cells[file] = (" ".join(name), "".join(linecache.getlines(file)))
    return cells


def require_watcher() -> None:
    if "MILLPOND_WATCHER" not in os.environ:
        raise NotLoadedError("nothing is watching this process. Start Python with `millpond run -- python ...`.")


def ask(folder: str, options: list[str]) -> bytes:
    """What `millpond report` prints for this process. `folder` takes a file of ours."""
    import subprocess

    # The command is a child of the job, and should not show in its own report.
    variables = {name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "MILLPOND_WATCHER")}
    cells = Path(folder, "cells")
    cells.write_text(json.dumps(_cells()))
    command = [command_path(), "report", f"--pid={os.getpid()}", f"--cells={cells}", *options]
    done = subprocess.run(command, check=False, env=variables, capture_output=True)
    if done.returncode != 0:
        raise NotLoadedError(done.stderr.decode(errors="replace").strip().removeprefix("millpond: "))
    return done.stdout


def report() -> Report:
    """The verdict so far on this process's job. Raises `NotLoadedError` unless `millpond run` is watching it."""
    import tempfile

    require_watcher()
    with tempfile.TemporaryDirectory() as folder:
        data, page = Path(folder, "json"), Path(folder, "html")
        text = ask(folder, [f"--json={data}", f"--html={page}"])
        return Report(text.decode().rstrip(), page.read_bytes().decode(), json.loads(data.read_bytes()))
