"""NumPy's view of a pool's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._native import Memory


class _Bytes:
    """The base of an array, which keeps its memory."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.size,),
            "data": (memory.address, False),
        }


def bytes_of(memory: Memory) -> NDArray[Any]:
    import numpy

    return numpy.asarray(_Bytes(memory))
