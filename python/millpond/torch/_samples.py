"""Moving samples into their batch one at a time, so that a worker never holds a batch twice.

A part of a sample is moved only if nothing else refers to it or to its memory. So moving it frees that memory, and no
later change by the data set can be missed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy
import torch
from torch import Tensor

# The keys and indices that lead from a sample to one of its parts.
_Path: TypeAlias = tuple[Any, ...]

# A shorter part takes less time to copy than to look at.
_LEAST_BYTES = 64 << 10
# Workers tend to finish their batches together. If each took its next block at once, the pool would have to grow before
# the consumer could drop a batch. So the first of this many parts of a batch is made without one.
_PARTS = 4
_MAX_DEPTH = 4
_NUMBERS = frozenset(map(numpy.dtype, ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]))
_storage_users = getattr(torch._C, "_storage_Use_Count", None)


def gather(dataset: Any, indices: list[Any], make_batch: Callable[[Tensor, int], Tensor | None]) -> list[Any]:
    """The samples for `default_collate`, in which large tensors and arrays have become rows of their batches.

    `make_batch` gives an empty batch of so many tensors like the one that it is shown, or None.
    """
    count = len(indices)
    made = [dataset[index] for index in indices[: count // _PARTS]]
    parts = _movable_parts(made, 0, ()) if made else ()
    batches = {path: batch for path, like in parts if (batch := make_batch(like, count)) is not None}
    if not batches:
        return made + [dataset[index] for index in indices[len(made) :]]
    for index in range(count):
        if index == len(made):
            made.append(dataset[indices[index]])
        for path, batch in batches.items():
            _replace(made, index, _moved(made, index, path, batch[index]))
    return made


def _replace(samples: list[Any], index: int, sample: Any) -> None:
    """A function of its own, so that no variable refers to the sample when its next part is moved."""
    if sample is not None:
        samples[index] = sample


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


# What that gives for an object with one holder, which differs between releases of Python.
_ONE_HOLDER = _references([object()], 0)


def _as_movable_tensor(value: object) -> Tensor | None:
    """A tensor over `value`, if that is large and the only user of its memory."""
    if type(value) is numpy.ndarray:
        is_own = value.flags.owndata and value.flags.writeable and value.dtype in _NUMBERS
        return torch.from_numpy(value) if is_own and value.nbytes >= _LEAST_BYTES else None
    if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        return None
    if value.nbytes < _LEAST_BYTES or value.requires_grad or value.is_quantized or _storage_users is None:
        return None
    # A storage cannot be resized if NumPy has made it or seen it. Its two users are the tensor and this variable.
    storage = value.untyped_storage()
    return value if storage.resizable() and _storage_users(storage._cdata) == 2 else None


def _keys(value: Any) -> Any:
    return value if type(value) is dict else range(len(value)) if type(value) in (list, tuple) else ()


def _movable_parts(holder: Any, key: Any, path: _Path) -> Iterator[tuple[_Path, Tensor]]:
    if _references(holder, key) != _ONE_HOLDER:
        return
    value = holder[key]
    if (tensor := _as_movable_tensor(value)) is not None:
        yield path, tensor
    for inner in _keys(value) if len(path) < _MAX_DEPTH else ():
        # A long list of numbers is common, and holds nothing large.
        if type(value) is list and type(value[inner]) in (int, float):
            break
        yield from _movable_parts(value, inner, (*path, inner))


def _moved(holder: Any, key: Any, path: _Path, row: Tensor) -> Any:
    """Copies the part at `path` under `holder[key]` to `row`. Returns what replaces `holder[key]`, or else None."""
    if _references(holder, key) != _ONE_HOLDER:
        return None
    value = holder[key]
    if not path:
        tensor = _as_movable_tensor(value)
        if tensor is None or tensor.dtype != row.dtype or tensor.shape != row.shape:
            return None
        row.copy_(tensor)
        return row if tensor is value else row.numpy()
    inner = path[0]
    if inner not in _keys(value) or (part := _moved(value, inner, path[1:], row)) is None:
        return None
    if type(value) is tuple:
        return (*value[:inner], part, *value[inner + 1 :])
    value[inner] = part
    return value
