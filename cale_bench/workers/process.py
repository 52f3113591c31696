"""The entry point of a worker process, which reads tasks from stdin and writes results to stdout."""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from threading import RLock, Thread
from typing import Any, BinaryIO

from tqdm import tqdm

from cale_bench.workers.pool import DONE_MESSAGE, READY_MESSAGE
from cale_bench.workers.serialization import deserialize_task, format_remote_error


def main() -> None:
    _ignore_parent_signals()
    task_pipe, result_pipe = _detach_standard_streams()
    result_pipe.write(READY_MESSAGE)
    tqdm.set_lock(RLock())  # its default is a semaphore, which Python reports as leaked after a kill
    serialized_tasks: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_receive_tasks, args=(task_pipe, serialized_tasks), daemon=True).start()
    while True:
        for message in _execute_task(serialized_tasks.get()):
            result_pipe.write(message)
            result_pipe.flush()


def _ignore_parent_signals() -> None:
    """Ignore the signals that the parent also receives and handles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills its workers
    if "SUBMITIT_FOLDER" in os.environ:  # on Slurm's preemption and timeout signals, the parent is requeued
        for signal_number in signal.SIGTERM, signal.SIGUSR2:
            signal.signal(signal_number, signal.SIG_IGN)


def _detach_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Return the pipes from and to the parent, and redirect stdin to /dev/null and stdout to stderr."""
    task_pipe = os.fdopen(os.dup(0), "rb")
    result_pipe = os.fdopen(os.dup(1), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, 0)
    if os.name == "posix":  # if a fork in the user's code kept the pipe open, the parent would not get EOF
        os.register_at_fork(after_in_child=lambda: os.dup2(null_descriptor, result_pipe.fileno()))
    os.dup2(2, 1)  # a print in the user's code must not corrupt the results
    sys.stdout = sys.stderr
    return task_pipe, result_pipe


def _receive_tasks(task_pipe: BinaryIO, serialized_tasks: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            serialized_tasks.put(pickle.load(task_pipe))
    os._exit(0)  # the parent has exited, so free the GPU even in the middle of a shard


def _execute_task(serialized_task: bytes) -> Iterator[bytes]:
    """Yield the task's pickled messages. Rows and items are sent as indices, because these are copies."""
    try:
        measure_shard, shard = deserialize_task(serialized_task)
        row_indices: dict[Any, int] = {row: index for index, row in enumerate(shard)}
        for row, item, value in measure_shard(shard):
            yield pickle.dumps((row_indices[row], shard[row].index(item), value))
    except Exception as error:
        yield pickle.dumps(format_remote_error(error))
    else:
        yield pickle.dumps(DONE_MESSAGE)


if __name__ == "__main__":
    main()
