"""The Rust tests' strict stand-in for the CUDA driver, which aborts the process on a race or a broken rule."""

import ctypes

import pytest
from support import HERE, apart

LIBRARY = HERE.parents[1] / "target/debug/deps/libsimulated_driver.so"


def on_the_simulated_driver(function, *arguments):
    if not LIBRARY.exists():
        pytest.skip("`cargo test --workspace` builds the simulated driver")
    apart(function, *arguments)


class Driver:
    """Making one loads it. Its methods are the driver's functions, on numbers."""

    def __init__(self, device=0):
        self._library = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)
        self.cuInit(0)
        self.use(device)

    def __getattr__(self, name):
        def call(*arguments):
            words = [ctypes.c_size_t(value) if isinstance(value, int) else value for value in arguments]
            assert self._library[name](*words) == 0

        return call

    def ask(self, name, *arguments):
        """For a function whose result goes where `...` is."""
        result = ctypes.c_size_t()
        getattr(self, name)(*(ctypes.byref(result) if value is ... else value for value in arguments))
        return result.value

    def use(self, device):
        self.cuCtxSetCurrent(self.ask("cuDevicePrimaryCtxRetain", ..., device))

    def stream(self, is_blocking=False):
        return self.ask("cuStreamCreate", ..., int(not is_blocking))

    def read(self, address, size, stream=0):
        room = ctypes.create_string_buffer(size)
        self.cuMemcpyDtoHAsync_v2(room, address, size, stream)
        return room.raw

    def used(self):
        total = ctypes.c_size_t()
        free = self.ask("cuMemGetInfo_v2", ..., ctypes.byref(total))
        return total.value - free
