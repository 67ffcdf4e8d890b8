"""tqdm, with a thread lock. Import it from here.

Its default lock is a multiprocessing semaphore. From Python 3.14 that starts a resource tracker
process on Linux too, which warns of a leaked semaphore whenever this process is killed.
"""

import threading

from tqdm import tqdm

__all__ = ["tqdm"]

tqdm.set_lock(threading.RLock())
