"""The `%%millpond` magic of IPython and Jupyter."""

from typing import Any

from ._track import track


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext millpond`, which the kernel that `python -m millpond` installs does by itself."""

    def millpond(line: str, cell: str) -> None:
        """Runs the cell, and says how much memory it needed and kept, in which lines, and what holds that."""
        from IPython.core.error import UsageError

        if line.strip():
            raise UsageError("%%millpond takes no arguments")
        with track() as usage:
            # The blank line stands for the magic's own, so that lines have the numbers that the cell shows.
            code = "\n" + shell.transform_cell(cell)
            name = shell.compile.cache(code, shell.execution_count - 1, raw_code="\n" + cell)
            exec(shell.compile(code, name, "exec"), shell.user_global_ns, shell.user_ns)  # noqa: S102
        print(usage)

    shell.register_magic_function(millpond, magic_kind="cell")
