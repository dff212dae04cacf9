"""One shared copy of a data set for all the ranks on a machine."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from torch import distributed

from .._sealed import SealedFile
from .._share import SharedMapping, SharedSequence, share

_Key = TypeVar("_Key")
_Row = TypeVar("_Row")

_GROUPS: weakref.WeakSet[Any] = weakref.WeakSet()


@overload
def share_across_ranks(  # type: ignore[overload-overlap]
    load: Callable[[], Mapping[_Key, _Row]], group: distributed.ProcessGroup | None = None
) -> SharedMapping[_Key, _Row]: ...
@overload
def share_across_ranks(
    load: Callable[[], Iterable[_Row]], group: distributed.ProcessGroup | None = None
) -> SharedSequence[_Row]: ...
def share_across_ranks(load: Callable[[], Any], group: distributed.ProcessGroup | None = None) -> Any:
    """`millpond.share(load())`, which one rank on each machine runs for all the ranks there.

    Every rank has to call it, or every rank of `group`. If `load` fails on one of them, all of them raise.
    """
    if not callable(load):
        raise TypeError(f"load is a function that returns the rows, not a {type(load).__name__}: put `lambda:` first")
    if not (distributed.is_available() and distributed.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn("before init_process_group, each rank gets its own copy of the rows", stacklevel=2)
        return share(load())
    return _share_in(_gloo_group() if group is None else group, load)


def _gloo_group() -> Any:
    """NCCL would need each rank to have chosen its GPU, and would keep that busy for as long as the loading takes.

    The group is left to end with the default one. Dropping it right after a collective can deadlock in PyTorch 2.4.
    """
    for group in _GROUPS:
        # It is refused if the program has destroyed its groups and made new ones.
        with contextlib.suppress(ValueError):
            distributed.get_rank(group)
            return group
    _GROUPS.add(group := distributed.new_group(backend="gloo"))
    return group


def _share_in(group: Any, load: Callable[[], Any]) -> Any:
    def gather(value: object) -> list[Any]:
        values: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(values, value, group)
        return values

    def together(step: Callable[[], Any], describe: Callable[[Any], object]) -> tuple[Any, list[Any]]:
        """Runs a step, and returns its result and every rank's description of its own. One failure is everyone's."""
        try:
            result = step()
        except Exception as error:
            gather(RuntimeError(f"rank {distributed.get_rank()} could not load the rows to share: {error!r}"))
            raise
        descriptions = gather(describe(result))
        for description in descriptions:
            if isinstance(description, RuntimeError):
                raise description
        return result, descriptions

    machine = _machine()
    leader = gather(machine).index(machine)
    is_leader = leader == distributed.get_rank(group)
    own, references = together(lambda: share(load()) if is_leader else None, _reference_to)
    # The leader keeps its descriptor open until all have theirs.
    return together(lambda: own if is_leader else _follow(references[leader], load), lambda _: None)[0]


def _machine() -> tuple[str, int, int]:
    """It is equal for processes that can open each other's descriptors: one kernel, set of process ids and user."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino, os.geteuid()


def _reference_to(rows: object) -> bytes:
    """A pickle that names this process's descriptor in place of the file's bytes."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {SealedFile: _reduce_to_path}
    pickler.dump(rows)
    return stream.getvalue()


def _reduce_to_path(file: SealedFile) -> tuple[Any, ...]:
    return _open, (f"/proc/{os.readlink('/proc/self')}/fd/{file.descriptor}", os.fstat(file.descriptor))


def _open(path: str, expected: os.stat_result) -> SealedFile:
    if not os.path.samestat(os.stat(path), expected):
        raise FileNotFoundError(f"{path} is another file here")
    return SealedFile(os.open(path, os.O_RDONLY))


def _follow(reference: bytes, load: Callable[[], Any]) -> Any:
    try:
        return pickle.loads(reference)
    except OSError as error:
        warnings.warn(f"this rank loads its own rows, since it cannot open another's: {error}", stacklevel=1)
        return share(load())
