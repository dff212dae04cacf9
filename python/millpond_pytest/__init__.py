"""`pytest --millpond`. It stands apart from `millpond`, so that a run without the option imports nothing else."""

import os
import sys
from collections.abc import Generator

import pytest

_MARKERS = [
    "millpond_peak(size): with --millpond, fail if the test needs more memory than this, as in '200MiB'",
    "millpond_kept(size): with --millpond, fail if the test leaves more memory behind than this",
]
_RESTARTED = "_MILLPOND_PYTEST"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--millpond", action="store_true", help="run on millpond, and check the tests' memory markers")


def _restart_on_millpond() -> None:
    """An import cannot replace `malloc`, so pytest starts again under the command."""
    from millpond._library import command_path

    started = os.path.realpath(sys.argv[0]).split(os.sep)
    is_pytest = started[-1] in ("pytest", "py.test") or started[-2:] == ["pytest", "__main__.py"]
    if not is_pytest or _RESTARTED in os.environ:
        raise pytest.UsageError("--millpond cannot restart this program. Start it with `millpond run -- python ...`.")
    sys.stdout.flush()
    sys.stderr.flush()
    command = [command_path(), "run", "--quiet", "--track", "--", sys.executable, *sys.orig_argv[1:]]
    os.execve(command[0], command, {**os.environ, _RESTARTED: "1"})


# It comes before pytest captures the output, and before any of the project's code has run.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    if early_config.known_args_namespace.millpond and "MILLPOND_WATCHER" not in os.environ:
        _restart_on_millpond()
    yield


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("millpond"):
        from .checks import Checks

        config.pluginmanager.register(Checks(), "millpond-checks")
