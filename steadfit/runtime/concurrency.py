"""The number of usable cores, and an ordered parallel map with bounded memory."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path

_CGROUP_CPU_LIMIT_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """Return the logical cores that this process's CPU affinity and container quota allow."""
    # os.process_cpu_count needs Python 3.13, and a packed model supports 3.12.
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup v2, or a quota of "max"
        quota, period = map(int, _CGROUP_CPU_LIMIT_PATH.read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


def map_in_order[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], max_pending: int
) -> Iterator[Result]:
    """Yield the same results as `pool.map`, submitting at most `max_pending` items ahead."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
