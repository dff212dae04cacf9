"""`python -m millpond`: the `millpond` command, and `install-kernel`, which has to know this interpreter."""

import os
import signal
import sys

from ._library import command_path

_KERNEL_HELP = "Only as `python -m millpond`:\n  install-kernel  Install a Jupyter kernel that runs on millpond\n"


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["install-kernel"]:
        from ._kernel import install_kernel

        return install_kernel(arguments[1:])
    command = command_path()
    if arguments in (["-h"], ["--help"], ["help"]):
        import subprocess

        subprocess.run([command, *arguments], check=True)
        return print(f"\n{_KERNEL_HELP}", end="")
    # Python ignores these two as it starts, and the job would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(command, [command, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
