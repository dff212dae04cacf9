"""A Dask cluster's workers on millpond."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from distributed import Nanny, NannyPlugin, Worker, WorkerPlugin

from . import _native
from ._heap import is_loaded, stats
from ._library import library_path
from ._sizes import parse_budget

__all__ = ["Plugin"]

_PRELOAD = "LD_PRELOAD"
_LIMIT = "MILLPOND_MEMORY_LIMIT"
_SPILL = "MILLPOND_SPILL"
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"
_AT_IMPORT = {name: os.environ.get(name) for name in (_PRELOAD, _LIMIT, _SPILL, _ARROW_POOL)}


class Plugin(NannyPlugin):
    """`client.register_plugin(Plugin())` starts every worker on millpond, and restarts those that are running.

    Each worker's `Stats` is then `client.scheduler_info()["workers"][address]["metrics"]["millpond"]`.

    Near `memory_limit`, which is for each worker, its heap keeps fewer idle pages. With `spill`, a folder on the
    worker's machine, new memory then goes to unnamed files there. The limit kills nothing.
    """

    name = "millpond"
    idempotent = True
    _limit: int | None = None
    _spill: str | None = None
    _before: Mapping[str, str] = {}

    def __init__(self, *, memory_limit: int | str | None = None, spill: str | os.PathLike[str] | None = None) -> None:
        self._limit = parse_budget("memory_limit", memory_limit)
        self._spill = None if spill is None else os.fspath(spill)
        # Dask ignores an idempotent plugin whose name it knows, and these settings with it.
        self.idempotent = memory_limit is None and spill is None

    def setup(self, nanny: Nanny) -> None:
        def present(name: str) -> str:
            return nanny.env.get(name, _AT_IMPORT[name] or "")

        paths = re.split("[ :]", present(_PRELOAD))
        others = [path for path in paths if path and os.path.basename(path) != "libmillpond.so"]
        changes = {_PRELOAD: ":".join([library_path(), *others])}
        if self._limit is not None:
            changes[_LIMIT] = str(self._limit)
        if self._spill is not None:
            _native.check_spill_folder(self._spill)
            changes |= {_SPILL: os.path.abspath(self._spill), _ARROW_POOL: present(_ARROW_POOL) or "system"}
        self._before = {name: present(name) for name in changes} | {_PRELOAD: ":".join(others)}
        for variables in (nanny.pre_spawn_env, nanny.env):
            variables.update(changes)
        for options in _worker_options(nanny):
            options["plugins"] = (*_other_plugins(options), _Metrics())
        self.restart = nanny.process is not None

    def teardown(self, nanny: Nanny) -> None:
        for variables in (nanny.pre_spawn_env, nanny.env):
            variables.update(self._before)
        for options in _worker_options(nanny):
            options["plugins"] = _other_plugins(options)
        # A nanny passes variables on by setting its own, and a LocalCluster's nannies are in the user's process.
        for name in self._before:
            if (value := _AT_IMPORT[name]) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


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
