"""The wheel as a whole: its import, its command, the preloaded heap and marks."""

import ast
import json
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from support import COMMAND, MIB, apart, python

import millpond


def test_importing_loads_no_framework_and_starts_no_thread():
    code = "import millpond, os, sys; print(len(os.listdir('/proc/self/task')), *sys.modules)"
    threads, *modules = python("-c", code).stdout.split()
    assert threads == "1"
    assert not {"numpy", "torch", "cupy", "dask", "distributed"} & set(modules)


def test_the_command_is_native_and_leaves_signals_alone():
    assert COMMAND.read_bytes()[:4] == b"\x7fELF"
    assert subprocess.check_output([COMMAND, "--version"], text=True).split() == ["millpond", millpond.__version__]
    assert millpond.__version__ == version("millpond")
    status = subprocess.check_output([COMMAND, "run", "grep", "SigIgn", "/proc/self/status"], text=True)
    assert not int(status.split()[1], 16) & 1 << signal.SIGPIPE - 1


def test_the_stub_names_all_of_the_extension():
    package = Path(millpond.__file__).parent
    stub = ast.parse((package / "_native.pyi").read_text())
    named = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    assert (package / "py.typed").exists()
    assert public(dir(millpond._native)) == {"VERSION", *named}
    for name, node in named.items():
        methods = [item.name for item in node.body if isinstance(item, ast.FunctionDef)]
        assert public(methods) == public(dir(getattr(millpond._native, name)))


def heap_is_not_loaded():
    assert not millpond.is_loaded()
    for call in millpond.stats, millpond.trim:
        with pytest.raises(millpond.NotLoadedError, match="millpond run"):
            call()
    millpond.mark("nobody listens")


@pytest.mark.parametrize("preload", ["", "libc.so.6:{}"])
def test_a_heap_that_is_absent_or_behind_another_is_reported(preload):
    apart(heap_is_not_loaded, under=["env", "LD_PRELOAD=" + preload.format(millpond.library_path())])


def heap_is_counted_and_trimmed():
    before = millpond.stats().current.live
    block = bytearray(b"x") * (100 * MIB)
    assert 100 * MIB <= millpond.stats().current.live - before < 104 * MIB
    del block
    assert millpond.trim() >= 100 * MIB
    stats = millpond.stats()
    assert stats.current.committed < before + 16 * MIB < stats.peak.committed
    assert any(row.live for row in stats.classes) and "stranded" in str(stats)


def test_stats_and_trim_act_on_the_preloaded_heap():
    apart(heap_is_counted_and_trimmed, under=[COMMAND, "run", "--"])
    apart(heap_is_counted_and_trimmed, under=["env", f"LD_PRELOAD={millpond.library_path()}"])


def test_a_package_under_a_path_with_a_space_has_a_library_too(monkeypatch, tmp_path):
    monkeypatch.setattr(millpond._library, "__file__", "/my projects/millpond/_library.py")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = Path(millpond.library_path())
    assert path.is_relative_to(tmp_path) and path.is_file()


HOSTILE = '<script>alert("é")</script>\x1b[2J'


def leak_in_epochs():
    kept = []
    millpond.mark(HOSTILE)
    for epoch in range(6):
        millpond.mark(f"epoch {epoch}")
        kept.append(b"x" * (12 * MIB))
        deadline = time.monotonic() + 0.9
        while time.monotonic() < deadline:
            bytes(MIB)
    millpond.mark("é" * 500)


def test_marks_reach_the_verdict_the_recording_and_the_page(tmp_path):
    record, report, page = (tmp_path / name for name in ("run", "json", "html"))
    said = apart(leak_in_epochs, under=[COMMAND, "run", "--record", record, "--"]).stderr
    subprocess.run([COMMAND, "report", record, "--json", report, "--html", page], check=True, capture_output=True)
    result = json.loads(report.read_text())
    marks = result["marks"]
    assert [mark["label"] for mark in marks] == [HOSTILE, *(f"epoch {epoch}" for epoch in range(6)), "é" * 100]
    assert 4.4 < marks[6]["seconds"] - marks[1]["seconds"] < result["seconds"]
    assert result["verdict"]["kind"] == "leak" and 'from one mark "epoch N" to the next' in said
    assert "epoch 3" in page.read_text() and page.read_text().count("<script") == 1


RANKS = """
import time, torch, torch.distributed as group
group.init_process_group("gloo")
kept, running, deadline = [], torch.ones(1), time.monotonic() + 12
while running:
    kept += [torch.ones(2**18)] if group.get_rank() == 1 else []
    time.sleep(0.03)
    running = torch.tensor([float(time.monotonic() < deadline)])
    group.all_reduce(running, group.ReduceOp.MIN)
group.destroy_process_group()
"""


def test_torchrun_gets_one_verdict_that_names_the_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "ranks.py").write_text(RANKS)
    # A file is the meeting place: the usual store listens on every interface.
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'meeting'}", "--rdzv-conf=store_type=file"]
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    said = python(*torchrun, tmp_path / "ranks.py", under=[COMMAND, "run", "--json", tmp_path / "json", "--"]).stderr
    verdict = json.loads((tmp_path / "json").read_text())["verdict"]
    assert (verdict["kind"], verdict["process"]["rank"]) == ("leak", 1), said
    assert said.count("millpond: verdict") == 1 and "in rank 1, process" in said
