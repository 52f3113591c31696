"""The parent's side of the workers. Each worker measures one shard, and only the parent writes the store."""

import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from cale_bench.tasks.base import Row
from cale_bench.utils.errors import BenchError
from cale_bench.utils.progress import create_progress_bar, log_status
from cale_bench.workers.partitioning import partition_rows
from cale_bench.workers.serialization import serialize_task

# A worker writes READY_MESSAGE once, and then pickled messages. For each shard, it sends
# (row index, item index, value) for each result, followed by DONE_MESSAGE or by an error message.
READY_MESSAGE = b"ready\0\n"
DONE_MESSAGE = None
MessageQueue = SimpleQueue[tuple["Worker", tuple[int, int, Any] | str | None]]


class Worker:
    """A child process, and the threads that read its stdout and stderr."""

    def __init__(self, worker_id: int, environment: dict[str, str], messages: MessageQueue) -> None:
        self.worker_id = worker_id
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cale_bench.workers.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path), "TQDM_DISABLE": "1"},
        )
        self._log_thread = Thread(target=self._forward_log, daemon=True)
        self._log_thread.start()
        Thread(target=self._receive_messages, args=(messages,), daemon=True).start()

    def send_task(self, serialized_task: bytes) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # the process has exited, which `_receive_messages` reports
            pickle.dump(serialized_task, self.process.stdin)
            self.process.stdin.flush()

    def stop_process(self) -> None:
        assert self.process.stdin
        self.process.kill()  # a worker writes no file, so it needs no graceful shutdown
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait()
        self._log_thread.join(timeout=1)  # a child of the user's code may hold the pipe open

    def _receive_messages(self, messages: MessageQueue) -> None:
        """Put the worker's messages in `messages`, and then an error message when its process exits."""
        assert self.process.stdout
        with self.process.stdout as stdout, suppress(EOFError, pickle.UnpicklingError):
            for line in stdout:  # skips any output of the interpreter's startup, such as a sitecustomize's
                if line.endswith(READY_MESSAGE):
                    break
            while True:
                messages.put((self, pickle.load(stdout)))
        messages.put((self, _format_exit_status(self.process.wait())))

    def _forward_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stderr:
            for line in stderr:
                log_status(f"worker {self.worker_id}: {line.decode(errors='replace').rstrip()}")


class WorkerPool:
    """One worker for each environment. It starts with its first shard, and runs until `stop_workers`."""

    def __init__(self, environments: list[dict[str, str]]) -> None:
        self.environments = environments
        self._running_workers: dict[int, Worker] = {}  # by worker id, which starts at 1
        self._messages: MessageQueue = SimpleQueue()

    def run_measurement[Item](
        self, measure_shard: Callable[..., object], work: Mapping[Row, Sequence[Item]]
    ) -> Iterator[tuple[Row, Item, Any]]:
        """Run `measure_shard(shard)` in each worker, and yield the (row, item, value) tuples that it yields.

        If a worker fails, the others finish their shards, and BenchError is raised afterwards.
        """
        shards = partition_rows(work, len(self.environments))
        worker_ids_by_error: dict[str, list[int]] = defaultdict(list)
        rows_by_active_worker = {
            self._get_or_start_worker(worker_id): list(shard) for worker_id, shard in enumerate(shards, 1)
        }
        try:
            for worker, shard in zip(rows_by_active_worker, shards, strict=True):
                worker.send_task(serialize_task((measure_shard, shard)))
            with create_progress_bar(sum(map(len, work.values()))) as progress_bar:
                while rows_by_active_worker:
                    worker, message = self._messages.get()
                    if worker not in rows_by_active_worker:
                        continue
                    if isinstance(message, tuple):
                        row_index, item_index, value = message
                        row = rows_by_active_worker[worker][row_index]
                        progress_bar.update()
                        yield row, work[row][item_index], value
                        continue
                    del rows_by_active_worker[worker]
                    if isinstance(message, str):
                        worker_ids_by_error[message].append(worker.worker_id)
                        self._running_workers.pop(worker.worker_id).stop_process()
                        if rows_by_active_worker:
                            log_status(f"worker {worker.worker_id} failed; the others finish their shards.")
        finally:
            if rows_by_active_worker:  # the caller stopped early, or an exception was raised
                self.stop_workers()
        if worker_ids_by_error:
            raise BenchError(_format_worker_errors(worker_ids_by_error, len(shards)))

    def stop_workers(self) -> None:
        while self._running_workers:
            _, worker = self._running_workers.popitem()
            worker.stop_process()

    def _get_or_start_worker(self, worker_id: int) -> Worker:
        worker = self._running_workers.get(worker_id)
        if worker is None or worker.process.poll() is not None:
            worker = Worker(worker_id, self.environments[worker_id - 1], self._messages)
            self._running_workers[worker_id] = worker
        return worker


def _format_exit_status(return_code: int) -> str:
    if return_code >= 0:
        return f"it exited with status {return_code}."
    signal_number = -return_code
    message = f"it was terminated by signal {signal_number} ({signal.strsignal(signal_number)})."
    if signal_number == signal.SIGKILL:
        message += " The system may have run out of memory."
    return message


def _format_worker_errors(worker_ids_by_error: dict[str, list[int]], worker_count: int) -> str:
    lines = []
    for error, worker_ids in worker_ids_by_error.items():
        noun = "worker" if len(worker_ids) == 1 else "workers"
        lines.append(f"{noun} {', '.join(map(str, sorted(worker_ids)))} of {worker_count} failed: {error}")
    lines.append("Finished rows are stored. Run the same command to resume, with any value of workers=.")
    return "\n".join(lines)
