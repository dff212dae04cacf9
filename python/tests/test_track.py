"""`millpond.track()`, the pytest plugin and the notebook's magic."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, MIB, apart

import millpond

WATCHED = [COMMAND, "run", "--no-record", "--"]
CACHE = []


def is_near(size, mib):
    return abs(size / MIB - mib) < 1 + mib / 50


def track_blocks():
    bytes(900 * MIB)
    with millpond.track() as outer:
        first = b"x" * (100 * MIB)
        del first
        with millpond.track() as inner:
            b"y" * (30 * MIB + len(CACHE))
            CACHE.extend(bytearray(MIB) for _ in range(20))
        with millpond.track() as small:
            rows = [[row] for row in range(500_000)]
            del rows
    assert is_near(outer.peak, 100) and is_near(outer.kept, 20), outer
    assert is_near(inner.peak, 30) and is_near(inner.kept, 20), inner
    assert 35 * MIB < small.peak < 70 * MIB and is_near(small.kept, 0), small
    assert outer.lines[0].source.startswith('first = b"x"') and is_near(outer.lines[0].peak, 100), outer
    assert [(line.source[:5], line.kept > 0) for line in inner.lines] == [('b"y" ', False), ("CACHE", True)], inner
    assert inner.holders == ["test_track.CACHE, a list of 20"] and "held by       test_track.CACHE" in str(inner)

    with pytest.raises(ZeroDivisionError), millpond.track() as failed:
        CACHE.clear()
        len(CACHE) / len(CACHE)
    assert is_near(-failed.kept, 20) and failed.peak < MIB and gc.isenabled()


def test_blocks_have_their_own_figures():
    apart(track_blocks, under=WATCHED)


def test_tracking_needs_a_watcher(monkeypatch):
    monkeypatch.delenv("MILLPOND_WATCHER", raising=False)
    with pytest.raises(millpond.NotLoadedError, match="millpond run"), millpond.track():
        pass


TESTS = """
import sys, pytest
SEEN = []

def test_larger_one_first():
    assert bytes(600 << 20)

@pytest.mark.millpond_peak("50MiB")
@pytest.mark.millpond_kept("2MiB")
def test_fits():
    assert b"x" * (40 << 20)

@pytest.mark.millpond_peak("50MiB")
def test_too_large():
    assert bytes(309 << 20)

@pytest.mark.millpond_kept("2MiB")
def test_leaks():
    SEEN.extend(bytes(1 << 20) for _ in range(30))

def test_costs_nothing_unasked(request):
    assert ("millpond" in sys.modules) == request.config.getoption("millpond")
"""


def run_pytest(folder, *options):
    (folder / "test_job.py").write_text(TESTS)
    variables = os.environ | {"XDG_CACHE_HOME": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [Path(sys.executable).with_name("pytest"), "-p", "millpond", "-p", "xdist", "--strict-markers", *options]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
def test_a_failure_names_the_test_the_line_and_the_holder(tmp_path, options):
    done = run_pytest(tmp_path, "--millpond", *options)
    assert done.returncode == 1 and "2 failed, 3 passed" in done.stdout, done.stdout + done.stderr
    for text in [
        "test_job.py::test_too_large needed 309.0 MiB, and millpond_peak allows 50.0 MiB",
        "> assert bytes(309 << 20)",
        "test_job.py::test_leaks left behind 30.",
        "held by       test_job.SEEN, a list of 30",
        "MiB kept   test_job.py::test_larger_one_first",
    ]:
        assert text in done.stdout, done.stdout


def test_markers_do_nothing_without_the_option(tmp_path):
    done = run_pytest(tmp_path)
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout + done.stderr


def run_cells():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in [
        "%load_ext millpond",
        "%%millpond\nframes = []\nframes += [bytes(1 << 20) for _ in range(25)]\nlen(frames)",
    ]:
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
    assert result.result == 25 and shell.execution_count == 3
    assert not shell.run_cell("%%millpond\n1 / 0", store_history=True).success


def test_the_magic_reports_on_a_cell(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    printed = apart(run_cells, under=WATCHED).stdout
    assert (
        "kept          25." in printed and "Cell In[2]:3" in printed and "held by       frames, a list of 25" in printed
    )
