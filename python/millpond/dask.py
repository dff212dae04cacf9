"""A Dask cluster's workers on millpond."""

import os
import re
from dataclasses import asdict
from typing import Any

from distributed import Nanny, NannyPlugin, Worker, WorkerPlugin

from ._heap import is_loaded, stats
from ._library import library_path

__all__ = ["Plugin"]

_PRELOAD = "LD_PRELOAD"
_PRELOAD_AT_IMPORT = os.environ.get(_PRELOAD)


class Plugin(NannyPlugin):
    """`client.register_plugin(Plugin())` starts every worker on millpond, and restarts those that are running.

    Each worker's `Stats` is then `client.scheduler_info()["workers"][address]["metrics"]["millpond"]`.
    """

    name = "millpond"
    idempotent = True

    def setup(self, nanny: Nanny) -> None:
        present = nanny.env.get(_PRELOAD, _PRELOAD_AT_IMPORT or "")
        others = [path for path in re.split("[ :]", present) if path and os.path.basename(path) != "libmillpond.so"]
        for variables in (nanny.pre_spawn_env, nanny.env):
            variables[_PRELOAD] = ":".join([library_path(), *others])
        self._others = ":".join(others)
        for options in _worker_options(nanny):
            options["plugins"] = (*_other_plugins(options), _Metrics())
        self.restart = nanny.process is not None

    def teardown(self, nanny: Nanny) -> None:
        for variables in (nanny.pre_spawn_env, nanny.env):
            variables[_PRELOAD] = self._others
        for options in _worker_options(nanny):
            options["plugins"] = _other_plugins(options)
        # A nanny passes variables on by setting its own, and a LocalCluster's nannies are in the user's process.
        if _PRELOAD_AT_IMPORT is None:
            os.environ.pop(_PRELOAD, None)
        else:
            os.environ[_PRELOAD] = _PRELOAD_AT_IMPORT


class _Metrics(WorkerPlugin):
    name = "millpond"

    def setup(self, worker: Worker) -> None:
        if is_loaded():
            worker.metrics["millpond"] = _read
        else:
            advice = "millpond is not loaded in this worker: set distributed.worker.multiprocessing-method to spawn"
            worker.log_event("warn", {"message": advice})


def _read(_: Worker) -> dict[str, Any]:
    now = stats()
    return {"current": asdict(now.current), "peak": asdict(now.peak), "fragmentation": now.fragmentation}


def _worker_options(nanny: Nanny) -> list[dict[str, Any]]:
    """A nanny that has started a worker uses its own copy for the next."""
    return [nanny.worker_kwargs, *([nanny.process.worker_kwargs] if nanny.process else [])]


def _other_plugins(options: dict[str, Any]) -> tuple[object, ...]:
    return tuple(plugin for plugin in options.get("plugins", ()) if not isinstance(plugin, _Metrics))
