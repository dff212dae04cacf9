"""The parts of PyTorch's C++ that a pluggable allocator needs and is not given, found by their mangled names."""

import ctypes
import itertools

import torch

# c10::detail::torchCheckFail(const char*, const char*, unsigned, const char*)
_CHECK_FAIL = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"
# For each ABI of std::string: its name, its name as an argument, and the arguments of its constructor from a C string.
_STRINGS = [
    (
        "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE",
        "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
        "PKcRKS3_",
    ),
    ("NSs", "Ss", "PKcRKSaIcE"),
]
_PLUGGABLE = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
# Two of its methods, with their arguments.
CACHE_INFO = "9cacheInfoEaPm"
COPY = "11memcpyAsyncEPviPKvimP11CUstream_stb"
_CURRENT_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
# More than any release has, and what lies beyond them is copied and never used.
_MAX_VIRTUAL_FUNCTIONS = 96
# An object points to its table's first function, which follows an offset and the type's information.
_TABLE_HEADER = 2


def _address(name: str) -> int:
    """0 if no library of PyTorch's has it."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name, 0), ctypes.c_void_p).value or 0


def check_fail() -> int:
    if address := _address(_CHECK_FAIL):
        return address
    raise RuntimeError(f"PyTorch {torch.__version__} has no torchCheckFail, which millpond needs to report errors")


def out_of_memory_parts() -> list[int] | None:
    """The fields of `OutOfMemory` in exceptions.rs, if all are there."""
    # In older releases the class has only the constructor of its base.
    for kind, (string, argument, from_text) in itertools.product(["16OutOfMemoryError", "5Error"], _STRINGS):
        names = [f"_Z{string}C1E{from_text}", f"_Z{string}D1Ev", f"_ZN3c10{kind}C1ENS_14SourceLocationE{argument}"]
        parts = list(map(_address, [*names, "_ZTIN3c1016OutOfMemoryErrorE", "__cxa_allocate_exception", "__cxa_throw"]))
        if all(parts):
            return parts
    return None


def method_address(method: str) -> int:
    """Of the pluggable allocator's own method, or 0."""
    return _address(f"_Z{_PLUGGABLE}{method}")


def override(methods: dict[str, int]) -> set[str]:
    """Gives the current allocator these functions as its methods, as a subclass would. Returns those that it now has.

    The allocator gets a copy of its table of virtual functions, in which the entries with the old functions' addresses
    are replaced. What is not laid out as expected is left alone.
    """
    current, table = map(_address, [_CURRENT_ALLOCATOR, f"_ZTV{_PLUGGABLE}E"])
    if not (current and table):
        return set()
    header = _TABLE_HEADER * ctypes.sizeof(ctypes.c_size_t)
    pointer = ctypes.c_size_t.from_address(ctypes.c_size_t.from_address(current).value)
    if pointer.value != table + header:
        return set()
    entries = list((ctypes.c_size_t * (_TABLE_HEADER + _MAX_VIRTUAL_FUNCTIONS)).from_address(table))
    found = {old: method for method in methods if (old := method_address(method)) and entries.count(old) == 1}
    copy = (ctypes.c_size_t * len(entries))(*(methods[found[entry]] if entry in found else entry for entry in entries))
    # Tensors are still freed through it after the interpreter has dropped its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    pointer.value = ctypes.addressof(copy) + header
    return set(found.values())
