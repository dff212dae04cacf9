"""The `%%millpond` magic of IPython and Jupyter."""

import ast
from typing import Any

from ._track import track


def _run(shell: Any, cell: str) -> Any:
    """Returns the value of the cell's last expression. Running it through the shell would count as another cell."""
    # The blank line stands for the magic's own, so that lines have the numbers that the cell shows.
    code = "\n" + shell.transform_cell(cell)
    number = len(shell.history_manager.input_hist_raw) - 1
    name = shell.compile.cache(code, number, raw_code="\n" + cell)
    tree = shell.transform_ast(shell.compile.ast_parse(code, filename=name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(shell.compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)  # noqa: S102
    return last and eval(shell.compile(ast.Expression(last.value), name, "eval"), shell.user_global_ns, shell.user_ns)


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext millpond`, which millpond's own kernel does by itself."""
    from IPython.core.error import UsageError

    def millpond(line: str, cell: str) -> Any:
        """Runs the cell, and says how much memory it needed and kept, in which lines, and what holds that."""
        if line.strip():
            raise UsageError("%%millpond takes no arguments")
        with track() as usage:
            result = _run(shell, cell)
        print(usage)
        return result

    shell.register_magic_function(millpond, magic_kind="cell")
