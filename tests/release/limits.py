"""threadpoolctl holds the loader's lock and waits for the GIL, while a NumPy thread allocates with the GIL held."""

import os
import sys
import threading
import time

import numpy
import threadpoolctl

assert os.confstr("CS_GNU_LIBC_VERSION") == f"glibc {sys.argv[1]}"
end, kept = time.monotonic() + 5, []


def allocate():
    while time.monotonic() < end:
        batch = [numpy.ones(size << 10) for size in range(1, 200, 7)]
        kept.extend(batch if len(kept) < 200 else [])


worker = threading.Thread(target=allocate)
worker.start()
while worker.is_alive():
    assert threadpoolctl.threadpool_info()
