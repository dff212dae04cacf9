"""Sizes as users write and read them."""

import operator

from . import _native


def parse_budget(name: str, budget: int | str | None) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not (isinstance(budget, str) or hasattr(budget, "__index__")):
        raise TypeError(f"{name} is a whole number of bytes or a text such as '2GiB', not {budget!r}")
    size = _native.parse_size(budget) if isinstance(budget, str) else operator.index(budget)
    if size is None or not 0 < size < 2**63:
        raise ValueError(f"{name} is a size above 0, such as 2**31 or '2GiB', not {budget!r}")
    return size


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
