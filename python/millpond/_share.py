"""Read-only collections of which all the processes on a machine have one copy."""

from __future__ import annotations

import itertools
import operator
import pickle
from array import array
from bisect import bisect_left
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeVar, overload

from ._rows import read_row, write_row
from ._sealed import FileWriter, SealedFile

if TYPE_CHECKING:
    from typing_extensions import Self

_Key = TypeVar("_Key")
_Row = TypeVar("_Row")
_Row_co = TypeVar("_Row_co", covariant=True)

_WORD = 8


class _Indexed(Protocol[_Row_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> _Row_co: ...


def _write_table(writer: FileWriter, numbers: Any) -> range:
    """Stores an array of 64-bit numbers. Returns which words of the file they are."""
    first = writer.append(memoryview(numbers).cast("B"), _WORD) // _WORD
    return range(first, first + len(numbers))


def _read_table(file: SealedFile, words: range) -> memoryview:
    whole = file.view[: len(file.view) // _WORD * _WORD].cast("q")
    return whole[words.start :: words.step][: len(words)]


class _Immutable:
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class SharedSequence(_Immutable, Sequence[_Row_co]):
    """What `share` makes of rows. Each read gives a new object, and a slice is a view of the same memory."""

    def __init__(self, file: SealedFile, table: range) -> None:
        self._file, self._table = file, table
        self._view, self._places = file.view, _read_table(file, table)

    @property
    def nbytes(self) -> int:
        """The size of the shared memory. A slice holds all of it."""
        return len(self._view)

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: SupportsIndex) -> _Row_co: ...
    @overload
    def __getitem__(self, index: slice) -> SharedSequence[_Row_co]: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return SharedSequence(self._file, self._table[index])
        try:
            place = self._places[operator.index(index)]
        except IndexError:
            raise IndexError(f"there is no row {index} among {len(self)}") from None
        return read_row(self._view, place)

    def __iter__(self) -> Iterator[_Row_co]:
        return map(partial(read_row, self._view), self._places)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedSequence | list | tuple):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedSequence, (self._file, self._table)

    def __repr__(self) -> str:
        return f"<millpond.SharedSequence of {len(self)} rows in {self.nbytes} bytes>"


class SharedMapping(_Immutable, Mapping[_Key, _Row_co]):
    """What `share` makes of a mapping. It keeps the order of the keys, and each read gives a new object."""

    def __init__(self, file: SealedFile, *tables: range) -> None:
        from ._keys import stable_hash

        self._file, self._tables, self._hash = file, tables, stable_hash
        keys, values, hashes, indices, unhashed = tables
        self._keys: SharedSequence[_Key] = SharedSequence(file, keys)
        self._values: SharedSequence[_Row_co] = SharedSequence(file, values)
        # The keys' stable hashes in rising order, the index of the key for each, and the indices of the other keys.
        self._hashes, self._indices, self._unhashed = (_read_table(file, each) for each in (hashes, indices, unhashed))

    @property
    def nbytes(self) -> int:
        """The size of the shared memory."""
        return self._keys.nbytes

    @cached_property
    def _other_keys(self) -> dict[object, int]:
        """Each process makes its own index of the keys that have no stable hash."""
        return {self._keys[index]: index for index in self._unhashed}

    def _find(self, key: object) -> int | None:
        wanted = self._hash(key)
        if wanted is None:
            # It may still equal a number, as NumPy's booleans do.
            wanted = hash(key)
        for position in range(bisect_left(self._hashes, wanted), len(self._hashes)):
            if self._hashes[position] != wanted:
                break
            if self._keys[index := self._indices[position]] == key:
                return index
        return self._other_keys.get(key)

    def __getitem__(self, key: _Key) -> _Row_co:
        index = self._find(key)
        if index is None:
            raise KeyError(key)
        return self._values[index]

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[_Key]:
        return reversed(self._keys)

    def values(self) -> ValuesView[_Row_co]:
        return _Values(self)

    def items(self) -> ItemsView[_Key, _Row_co]:
        return _Items(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMapping, (self._file, *self._tables)

    def __repr__(self) -> str:
        return f"<millpond.SharedMapping of {len(self)} rows in {self.nbytes} bytes>"


class _Values(ValuesView[_Row_co]):
    """Iterates without looking each key up, as `_Items` does."""

    _mapping: SharedMapping[Any, _Row_co]

    def __iter__(self) -> Iterator[_Row_co]:
        return iter(self._mapping._values)


class _Items(ItemsView[_Key, _Row_co]):
    _mapping: SharedMapping[_Key, _Row_co]

    def __iter__(self) -> Iterator[tuple[_Key, _Row_co]]:
        return zip(self._mapping._keys, self._mapping._values, strict=True)


@overload
def share(rows: Mapping[_Key, _Row]) -> SharedMapping[_Key, _Row]: ...  # type: ignore[overload-overlap]
@overload
def share(rows: Iterable[_Row] | _Indexed[_Row]) -> SharedSequence[_Row]: ...
def share(rows: Any) -> Any:
    """A read-only copy of a sequence, an iterable or a mapping, in memory that worker processes share and never copy.

    Rows are pickled one at a time as they are read, so those of a generator never all exist as objects. NumPy arrays in
    a row come back as read-only views. A row that cannot be pickled raises a `TypeError` with its index.
    """
    if isinstance(rows, SharedSequence | SharedMapping):
        return rows
    with FileWriter() as writer:
        if isinstance(rows, Mapping):
            tables = _write_mapping(writer, rows)
            return SharedMapping(writer.seal(), *tables)
        places = array("q", map(partial(write_row, writer), _iterate(rows), itertools.count()))
        table = _write_table(writer, places)
        return SharedSequence(writer.seal(), table)


def _iterate(rows: Any) -> Iterator[Any]:
    kind = type(rows)
    if isinstance(rows, str | bytes):
        raise TypeError(f"share takes rows, not a {kind.__name__}: for a file's lines, write share(open(path))")
    if hasattr(kind, "columns") and kind.__module__.partition(".")[0] in ("pandas", "polars", "pyarrow"):
        advice = "pass its rows, as from pandas' to_dict('records'), Polars' iter_rows() or Arrow's to_pylist()"
        raise TypeError(f"iterating over a {kind.__name__} gives its columns: {advice}")
    if not hasattr(kind, "__iter__") and hasattr(kind, "__len__"):
        # Many of PyTorch's data sets raise no IndexError at their end.
        return (rows[index] for index in range(len(rows)))
    return iter(rows)  # type: ignore[no-any-return]


def _write_mapping(writer: FileWriter, rows: Mapping[Any, Any]) -> list[range]:
    """Returns the tables that a `SharedMapping` takes."""
    import numpy

    from ._keys import stable_hash

    keys, values, hashes, indices, unhashed = (array("q") for _ in range(5))
    for index, (key, value) in enumerate(rows.items()):
        keys.append(write_row(writer, key, index, "the key of row"))
        try:
            values.append(write_row(writer, value, index))
        except TypeError as error:
            raise TypeError(f"{error} (its key is {key!r})") from error.__cause__
        if (code := stable_hash(key)) is not None:
            hashes.append(code)
            indices.append(index)
        elif pickle.loads(pickle.dumps(key)) == key:
            unhashed.append(index)
        else:
            raise TypeError(f"the key of row {index} could never be found, because no copy of it equals it: {key!r}")
    order = numpy.argsort(hashes)
    ordered = (array("q", numpy.asarray(table)[order].tobytes()) for table in (hashes, indices))
    return [_write_table(writer, table) for table in (keys, values, *ordered, unhashed)]
