"""`python -m millpond install-kernel`, and an extension that ends such a kernel when its server has gone."""

import argparse
import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ._library import command_path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m millpond install-kernel",
        description="Install a Jupyter kernel that runs this Python under `millpond run`. By default it is for you "
        "alone, and every Jupyter that you start finds it.",
        epilog="Example: python -m millpond install-kernel --name spilling -- --memory-limit 8GiB --spill /scratch",
    )
    parser.add_argument("--name", default="millpond", help="a kernel of the same name is replaced (default: millpond)")
    parser.add_argument("--display-name", metavar="TEXT", help='what the menu shows (default: "Python (NAME)")')
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--user", action="store_true", help="install it for you alone (the default)")
    place.add_argument("--prefix", metavar="DIR", help="install it for the Jupyter under this folder")
    place.add_argument(
        "--sys-prefix", dest="prefix", action="store_const", const=sys.prefix, help="install it in this environment"
    )
    parser.add_argument("run_options", nargs="*", metavar="-- OPTION", help="options for `millpond run`")
    return parser


def _takes_options(run: list[str]) -> bool:
    """Whether the command runs a program with them. A stray word among them would be taken for the program."""
    trial = [*run[:2], *(["--no-record"] if "--no-record" not in run else []), *run[2:]]
    done = subprocess.run([*trial, "--", "echo", "ran"], check=False, stdin=subprocess.DEVNULL, capture_output=True)
    if done.stdout != b"ran\n":
        sys.stderr.buffer.write(done.stderr)
    return done.stdout == b"ran\n"


def install_kernel(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    try:
        ipykernel, jupyter = (importlib.import_module(f"{name}.kernelspec") for name in ("ipykernel", "jupyter_client"))
    except ImportError:
        sys.exit(f"millpond: a kernel needs ipykernel. Install it with: {sys.executable} -m pip install ipykernel")
    run = [os.path.abspath(command_path()), "run", *options.run_options]
    # Jupyter would only say that the kernel died.
    if options.run_options and not _takes_options(run):
        sys.exit("millpond: no kernel was installed, because `millpond run` does not take these options")
    overrides = {
        "argv": [*run, "--", *ipykernel.make_ipkernel_cmd(extra_arguments=["--ext", "millpond", "--ext", __name__])],
        "display_name": options.display_name or f"Python ({options.name})",
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            spec = ipykernel.write_kernel_spec(os.path.join(folder, "kernel"), overrides)
            place = jupyter.KernelSpecManager().install_kernel_spec(
                spec, options.name, user=options.prefix is None, prefix=options.prefix
            )
    except (OSError, ValueError) as error:
        sys.exit(f"millpond: no kernel was installed: {error}")
    print(f'Installed in {place}. Choose "{overrides["display_name"]}" as the kernel of your notebook.')


def load_ipython_extension(shell: object) -> None:
    """ipykernel ends when its parent has gone. Here the parent is `millpond run`, and the server is the one above."""
    # Jupyter leaves the variable out for a kernel that is meant to outlive it.
    if int(os.environ.get("JPY_PARENT_PID") or 0) > 1:
        threading.Thread(target=_end_with, args=(_grandparent(),), name="millpond-server", daemon=True).start()


def _grandparent() -> int:
    status = Path(f"/proc/{os.getppid()}/stat").read_bytes()
    # The name, in brackets, may have spaces. The state and the parent follow it.
    return int(status.rpartition(b")")[2].split()[1])


def _end_with(server: int) -> None:
    while True:
        time.sleep(1)
        # The notebook may have used up the descriptors.
        with contextlib.suppress(OSError):
            if _grandparent() != server:
                os._exit(1)
