"""Measuring each test, and failing those that pass their markers' sizes."""

from collections.abc import Generator
from typing import Any

import pytest

from millpond._sizes import parse_budget, size_text
from millpond._track import Tracked, measure

_SHOWN_TESTS = 5
_PROPERTY = "millpond"


def _limit(item: pytest.Item, name: str) -> int | None:
    marker = item.get_closest_marker(name)
    if marker is None:
        return None
    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1:
        pytest.fail(f"{name} takes one size, as in {name}('200MiB')", pytrace=False)
    return parse_budget(name, sizes[0])


class Checks:
    def __init__(self) -> None:
        self._usage: dict[str, list[int]] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        peak, kept = _limit(item, "millpond_peak"), _limit(item, "millpond_kept")

        def faults(usage: Tracked) -> list[str]:
            checks = [("needed", usage.peak, peak, "millpond_peak"), ("left behind", usage.kept, kept, "millpond_kept")]
            return [
                f"{item.nodeid} {verb} {size_text(size)}, and {marker} allows {size_text(limit)}"
                for verb, size, limit, marker in checks
                if limit is not None and size > limit
            ]

        # A collection takes a tenth of a second with a framework loaded, so unmarked tests get none.
        with measure(lambda usage: bool(faults(usage)), collects=(peak, kept) != (None, None)) as usage:
            result = yield
        # These reach the controlling process under xdist too.
        item.user_properties.append((_PROPERTY, [usage.peak, usage.kept]))
        if found := faults(usage):
            pytest.fail("\n".join([*found, repr(usage)]), pytrace=False)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, value in report.user_properties:
            if name == _PROPERTY and isinstance(value, list):
                self._usage[report.nodeid] = value

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        largest = sorted(self._usage.items(), key=lambda test: -test[1][0])[:_SHOWN_TESTS]
        if largest:
            terminalreporter.section("millpond: the tests with the highest peaks")
        for name, (peak, kept) in largest:
            terminalreporter.line(f"{size_text(peak):>11} at its peak, {size_text(kept):>11} kept   {name}")
