"""`python -m millpond`, and the Jupyter kernel that it installs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import apart, eventually, python

import millpond


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "millpond", *arguments], capture_output=True, text=True, check=False)


def test_the_module_is_the_command():
    assert command("--version").stdout.split() == ["millpond", millpond.__version__]
    assert command("run", "-q", "--", "sh", "-c", "exit 7").returncode == 7
    assert all(words in command("--help").stdout for words in ("millpond run", "install-kernel"))
    ignored = int(command("run", "-q", "grep", "SigIgn", "/proc/self/status").stdout.split()[1], 16)
    assert not any(ignored & 1 << number - 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    for name in "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "JUPYTER_DATA_DIR" / "kernels"


def test_options_are_checked_and_reach_the_kernels_command(kernels, tmp_path):
    for wrong in ["--", "--no-such"], ["--", "--memory-limit", "much"], ["--", "python"], ["--name", "a b"]:
        done = command("install-kernel", *wrong)
        assert done.returncode and "no kernel was installed" in done.stderr and not kernels.exists()
    python("-m", "millpond", "install-kernel", "--prefix", tmp_path, "--name", "small", "--", "--memory-limit", "1GiB")
    spec = json.loads((tmp_path / "share/jupyter/kernels/small/kernel.json").read_text())
    assert spec["argv"][1:6] == ["run", "--memory-limit", "1GiB", "--", sys.executable]
    assert spec["display_name"] == "Python (small)"


def serve_and_vanish():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(kernel_name="millpond", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def run(code, **options):
        return client.execute_interactive(code, timeout=60, **options)["content"]

    shown = []
    assert run("import millpond, os, time; assert millpond.is_loaded(); millpond.report()", output_hook=shown.append)
    (page,) = (each["content"]["data"]["text/html"] for each in shown if each["msg_type"] == "execute_result")
    assert page.startswith("<iframe")

    def interrupt(message):
        if message["msg_type"] == "stream":
            manager.interrupt_kernel()

    reply = run("print('begun', flush=True); time.sleep(60)", output_hook=interrupt, stop_on_error=False)
    assert reply["ename"] == "KeyboardInterrupt"
    reply = run("", user_expressions={"id": "os.getpid()"})
    print(reply["user_expressions"]["id"]["data"]["text/plain"], flush=True)
    os._exit(0)


def test_the_kernel_reports_can_be_interrupted_and_ends_with_its_server(kernels):
    assert str(kernels / "millpond") in python("-m", "millpond", "install-kernel").stdout
    kernel = int(apart(serve_and_vanish).stdout)
    try:
        eventually(lambda: not Path(f"/proc/{kernel}").exists())
    except BaseException:
        os.kill(kernel, signal.SIGKILL)
        raise
