"""Uses the installed package, under `millpond run`."""

import millpond

assert millpond.is_loaded() and millpond.stats().current.live > 0
pool = millpond.Pool("shared", budget="16MiB")
for step in range(8):
    batch = pool.empty((1 << 20,), "float32")
    batch.fill(step)
    assert batch.sum() == step << 20
assert pool.stats().hits > 0
