"""Support for worker processes: the available core count, and exiting with the parent."""

import os
import threading
import time
from contextlib import suppress


def count_physical_cores() -> int:
    """Return the number of physical cores available to this process, within container limits."""
    import joblib  # slow to import, and most commands do not need it

    return int(joblib.cpu_count(only_physical_cores=True))


def exit_with_parent(parent_pid: int) -> None:
    """Exit this process when `parent_pid` exits. After SIGKILL, a parent cannot stop workers."""
    import psutil

    def monitor_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=monitor_parent, daemon=True).start()
