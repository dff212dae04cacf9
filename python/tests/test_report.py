"""`millpond.report()`, in a script and in a notebook's cells."""

import time

import pytest
from support import COMMAND, apart

import millpond


def test_it_needs_a_watcher(monkeypatch):
    monkeypatch.delenv("MILLPOND_WATCHER", raising=False)
    with pytest.raises(millpond.NotLoadedError, match="millpond run"):
        millpond.report()


def leak_until_found(step):
    """Returns the first report that finds a leak."""
    for _ in range(20):
        for _ in range(100):
            step()
            time.sleep(0.02)
        report = millpond.report()
        if report.kind == "leak":
            return report
    raise AssertionError(report)


def leak_in_a_script():
    kept = []
    report = leak_until_found(lambda: kept.append(bytearray(b"<b>") * 100_000))
    assert "kept.append(bytearray(" in report.data["verdict"]["line"]["source"]
    assert "your line     <lambda> at " in repr(report) and "still running" in str(report)
    assert report._repr_html_().startswith("<iframe sandbox") and "&amp;lt;b&amp;gt;" in report._repr_html_()


def test_a_running_job_gets_its_own_verdict():
    apart(leak_in_a_script, under=[COMMAND, "run", "--no-record", "--"])


def leak_in_a_cell():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell("kept = []", store_history=True)
    shell.run_cell("def step():\n    kept.append(b'x' * (300_000 + len(kept)))", store_history=True)
    report = leak_until_found(shell.user_ns["step"])
    assert "your line     step at Cell In[2]:2" in str(report) and "> kept.append(b'x'" in str(report), report


def test_lines_are_named_by_cell(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    apart(leak_in_a_cell, under=[COMMAND, "run", "--no-record", "--"])
