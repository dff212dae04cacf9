"""A file in memory that is written once and then sealed, and how it reaches another process."""

from __future__ import annotations

import gc
import mmap
import os
import pickle
import weakref
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self

# Shorter writes are gathered, since a system call for each row would take longer than pickling it.
_WRITE_SIZE = 256 << 10

_ALIVE: weakref.WeakSet[SealedFile] = weakref.WeakSet()


class SealedFile:
    """Bytes that no process can change, as `view`. They go when the last descriptor and the last view have gone.

    `multiprocessing` sends the descriptor. Any other pickle may be opened later or elsewhere, so it has the bytes.
    """

    def __init__(self, descriptor: int) -> None:
        """Takes the descriptor over."""
        from multiprocessing.reduction import ForkingPickler

        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.set_inheritable(descriptor, False)
        # `torch.from_numpy` ignores that an array is read-only. A write through such a tensor would crash on a
        # read-only mapping. On a private one it copies a page, and no other process sees it.
        self.view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)).toreadonly()
        ForkingPickler.register(SealedFile, _reduce_to_descriptor)
        _ALIVE.add(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _from_bytes, (pickle.PickleBuffer(self.view) if int(protocol) >= 5 else bytes(self.view),)


class FileWriter:
    """Fills a new file, within a `with` block."""

    def __init__(self) -> None:
        self._descriptor = _native.open_memory_file()
        self._written = 0
        # Python's buffered files would not do: a child that is forked meanwhile could flush its copy of the buffer.
        self._pending = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def append(self, data: bytes | memoryview, alignment: int = 1) -> int:
        """Adds a run of bytes at the next multiple of `alignment`, and returns that offset."""
        end = self._written + len(self._pending)
        padding = -end % alignment
        if padding:
            self._pending += bytes(padding)
        if len(self._pending) + len(data) < _WRITE_SIZE:
            self._pending += data
        else:
            self._flush()
            self._write(data)
        return end + padding

    def seal(self) -> SealedFile:
        # An empty file cannot be mapped.
        self.append(b"\0")
        self._flush()
        _native.seal_memory_file(self._descriptor)
        return SealedFile(os.dup(self._descriptor))

    def _flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._write(pending)

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except OSError as error:
                problem = f"shared memory cannot grow past {self._written} bytes (`ulimit -f` limits it too)"
                raise OSError(error.errno, f"{problem}: {error.strerror}") from None
            self._written += count
            rest = rest[count:]


def _from_bytes(data: bytes) -> SealedFile:
    with FileWriter() as writer:
        writer.append(data)
        return writer.seal()


def _reduce_to_descriptor(file: SealedFile) -> tuple[Any, ...]:
    from multiprocessing.reduction import DupFd

    return _from_descriptor, (DupFd(file.descriptor),)


def _from_descriptor(duplicate: Any) -> SealedFile:
    return SealedFile(duplicate.detach())


def _in_child() -> None:
    """Reading rows makes objects, which sets off full collections. Those write to every container that the child has
    inherited, and so copy tens of MiB of its parent's modules. The collector leaves frozen objects alone.
    """
    if _ALIVE:
        gc.freeze()


os.register_at_fork(after_in_child=_in_child)
