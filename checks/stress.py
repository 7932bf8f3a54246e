"""Check precision, memory, threads, the kernel cache, Ctrl-C and failing reads over long runs."""

import sys

from testing.stress import (
    cold_cache_faults,
    concurrency_faults,
    drift_error,
    failed_loads,
    memory_growth,
    torn_states,
)


def main() -> int:
    failed = False
    for name, check, limit in [
        ("relative error after 10^9 samples", lambda: drift_error(10**9, 1000), 1e-9),
        ("bytes gained over 10^6 wrapper steps", lambda: memory_growth(10**6), 20_000),
        ("wrong results in threads and forked children", lambda: concurrency_faults(25), 0),
        ("failures of 8 processes on a cold kernel cache", lambda: cold_cache_faults(8), 0),
        ("states torn by Ctrl-C or by a save in another thread", lambda: torn_states(100), 0),
        ("loads left half done by a failing read", lambda: failed_loads(500), 0),
    ]:
        value = check()
        failed |= value > limit
        print(f"{name}: {value:.3g} (at most {limit:g})", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
