"""A subprocess for test_locking.py: `python lock_process.py ERRNO HOSTNAME CLOCK_OFFSET LEASE_TIMEOUT`.

It executes each line of stdin as a statement, and then prints `ok` or the BenchError.
"""

import errno
import fcntl
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from filelock._filesystem import _exchange

from cale_bench.store.cell_writer import CellWriter
from cale_bench.store.run import SampleKeys
from cale_bench.utils import locking
from cale_bench.utils.errors import BenchError
from tests.support.run_records import build_run_record

GRID_DIRECTORY = Path("runs/demo")
CELL_DIRECTORY = GRID_DIRECTORY / "cell"
ROW_IDS = ["0", "1", "2"]
lock_stack = ExitStack()


def make_failing_flock(error_number):
    def raise_flock_error(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    return raise_flock_error


def acquire_lock():
    lock_stack.enter_context(locking.hold_lock(GRID_DIRECTORY))


def release_lock():
    lock_stack.close()


def open_writer():
    record = build_run_record(n=len(ROW_IDS))
    return CellWriter(CELL_DIRECTORY, record, SampleKeys(["plain"] * len(ROW_IDS), ROW_IDS))


def make_sample(row_id):
    return {"key": f"plain/{row_id}", "scores": {"em": 1.0}, "hostname": socket.gethostname()}


def increment_counter(repeat_count):
    counter_path = Path("counter")
    for _ in range(repeat_count):
        with locking.hold_lock(GRID_DIRECTORY):
            count = int(counter_path.read_text())
            time.sleep(0.005)
            counter_path.write_text(str(count + 1))


def simulate_host(error_number, hostname, clock_offset):
    if error_number:
        fcntl.flock = make_failing_flock(error_number)
        # NFS also rejects renameat2(RENAME_EXCHANGE), which filelock calls through ctypes.
        _exchange._rename_call = lambda: (lambda source, target, flags: errno.EINVAL, 2)
    socket.gethostname = lambda: hostname
    get_time = time.time
    time.time = lambda: get_time() + clock_offset


if __name__ == "__main__":
    simulate_host(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
    locking.LEASE_TIMEOUT_SECONDS = float(sys.argv[4])
    for statement in sys.stdin:
        try:
            exec(statement)
        except BenchError as error:
            print(error, flush=True)
        else:
            print("ok", flush=True)
