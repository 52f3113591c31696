"""Locks between real processes, with flock and on a simulated file system without it."""

import errno
import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cale_bench.store.run import Run
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import remove_temp_files, write_atomically
from cale_bench.utils.jsonl import append_record, truncate_partial_line
from cale_bench.utils.locking import hold_lock
from tests.support import lock_process
from tests.support.lock_process import CELL_DIRECTORY, GRID_DIRECTORY, make_failing_flock

LEASE_TIMEOUT = 1.0
REPLY_TIMEOUT = 15.0
TAKEOVER_MESSAGE = f"another process took over the lock on {GRID_DIRECTORY}"


class LockProcess(subprocess.Popen):
    def send_statement(self, statement):
        self.stdin.write(f"{statement}\n".encode())

    def read_reply(self, timeout=REPLY_TIMEOUT):
        """Return the next line of stdout, or None after `timeout` seconds."""
        readable, _, _ = select.select([self.stdout], [], [], timeout)
        return self.stdout.readline().decode().strip() if readable else None

    def run_statement(self, statement):
        self.send_statement(statement)
        assert self.read_reply() == "ok"

    def suspend_process(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start_process():
    processes = []

    def start_lock_process(hostname, error_number=errno.ENOSYS, clock_offset=0, lease_timeout=LEASE_TIMEOUT):
        arguments = map(str, (error_number, hostname, clock_offset, lease_timeout))
        command = [sys.executable, lock_process.__file__, *arguments]
        process = LockProcess(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        processes.append(process)
        process.run_statement("pass")
        return process

    yield start_lock_process
    for process in processes:
        process.kill()
        process.communicate()


def read_cell_files():
    return {path.name: path.read_bytes() for path in CELL_DIRECTORY.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error_number", "successor_hostname"),
    [
        (errno.ENOSYS, "node1"),
        (errno.ENOSYS, "node2"),
        (errno.ENOLCK, "node2"),
        (errno.EOPNOTSUPP, "node2"),
        (524, "node2"),
    ],
)
def test_successor_acquires_lease_of_killed_holder(start_process, capfd, error_number, successor_hostname):
    holder = start_process("node1", error_number)
    holder.run_statement("acquire_lock()")
    holder.kill()
    holder.wait()
    start_process(successor_hostname, error_number, clock_offset=-86400).run_statement("acquire_lock()")
    assert "its lease expires in 1 s" in capfd.readouterr().err


@pytest.mark.parametrize("marker_content", ["", "4242\nnode1\n"])
def test_marker_of_filelock_fallback_does_not_block(start_process, capfd, marker_content):
    GRID_DIRECTORY.parent.mkdir()
    Path("runs/.demo.lock").write_text(marker_content)
    start_process("node2").run_statement("acquire_lock()")
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_busy_holder_keeps_lease_despite_clock_skew(start_process):
    holder = start_process("node1")
    waiter = start_process("node2", clock_offset=86400)
    holder.run_statement("acquire_lock(); deadline = time.monotonic() + 3 * locking.LEASE_TIMEOUT_SECONDS")
    waiter.send_statement("acquire_lock()")
    holder.run_statement("while time.monotonic() < deadline: pass")
    assert waiter.read_reply(timeout=0) is None
    holder.run_statement("open_writer(); release_lock()")
    assert waiter.read_reply() == "ok"


@pytest.mark.slow
def test_successors_of_killed_holder_exclude_each_other(start_process):
    Path("counter").write_text("0")
    holder, *successors = [start_process(f"node{index}") for index in range(4)]
    holder.run_statement("acquire_lock()")
    holder.kill()
    for successor in successors:
        successor.send_statement("increment_counter(10)")
    assert [successor.read_reply() for successor in successors] == ["ok"] * 3
    assert Path("counter").read_text() == "30"


@pytest.mark.slow
@pytest.mark.parametrize("successor_statement", ["pass", "release_lock()"])
def test_resumed_holder_cannot_write_after_takeover(start_process, successor_statement):
    holder = start_process("node1")
    successor = start_process("node2")
    holder.run_statement("acquire_lock(); writer = open_writer(); writer.append_if_missing(make_sample(0))")
    holder.suspend_process()
    successor.run_statement("acquire_lock(); writer = open_writer()")
    successor.run_statement("for row_id in ROW_IDS: writer.append_if_missing(make_sample(row_id))")
    successor.run_statement("writer.run.save_as_complete(writer.get_ordered_samples())")
    successor.run_statement(successor_statement)
    expected_files = read_cell_files()

    holder.send_signal(signal.SIGCONT)
    for statement in (
        "writer.append_if_missing(make_sample(1))",
        "writer.run.save_as_complete([make_sample(0)])",
        "writer.run.save_record()",
    ):
        holder.send_statement(statement)
        assert holder.read_reply().startswith(TAKEOVER_MESSAGE)
    assert read_cell_files() == expected_files
    hostnames = [sample["hostname"] for sample in Run.from_directory(CELL_DIRECTORY).read_samples()]
    assert hostnames == ["node1", "node2", "node2"]


def test_resumed_holder_does_not_release_lease_of_successor(start_process):
    holder = start_process("node1")
    successor = start_process("node2")
    holder.run_statement("acquire_lock()")
    holder.suspend_process()
    successor.run_statement("acquire_lock()")
    holder.send_signal(signal.SIGCONT)
    holder.run_statement("release_lock()")
    holder.send_statement("acquire_lock()")
    assert holder.read_reply(timeout=LEASE_TIMEOUT / 2) is None
    successor.run_statement("open_writer(); release_lock()")
    assert holder.read_reply() == "ok"


@pytest.mark.slow
def test_resumed_holder_keeps_lease_if_there_was_no_takeover(start_process, capfd):
    holder = start_process("node1")
    waiter = start_process("node2")
    holder.run_statement("acquire_lock()")
    holder.suspend_process()
    time.sleep(1.5 * LEASE_TIMEOUT)
    holder.send_signal(signal.SIGCONT)
    time.sleep(LEASE_TIMEOUT / 2)  # for the heartbeat thread to reacquire the lease
    waiter.send_statement("acquire_lock()")
    assert waiter.read_reply(timeout=2 * LEASE_TIMEOUT) is None
    waiter.kill()
    waiter.wait()
    holder.run_statement("open_writer(); release_lock(); acquire_lock()")
    assert capfd.readouterr().err.count("Waiting") == 1  # the holder released the lease that it reacquired


def test_flock_is_held_during_suspension_and_released_by_kill(start_process):
    holder = start_process("node1", error_number=0, lease_timeout=0.1)
    successor = start_process("node2", error_number=0, lease_timeout=0.1)
    holder.run_statement("acquire_lock()")
    holder.suspend_process()
    successor.send_statement("acquire_lock()")
    assert successor.read_reply(timeout=0.5) is None
    holder.kill()
    assert successor.read_reply() == "ok"
    assert [path.name for path in Path("runs").iterdir()] == [".demo.lock"]


def test_host_with_flock_waits_for_lease(start_process):
    holder = start_process("node1")
    waiter = start_process("login", error_number=0)
    holder.run_statement("acquire_lock()")
    waiter.send_statement("acquire_lock()")
    assert waiter.read_reply(timeout=LEASE_TIMEOUT / 2) is None
    holder.run_statement("open_writer(); release_lock()")
    assert waiter.read_reply() == "ok"


def test_flock_holder_cannot_write_after_first_lease(start_process):
    holder = start_process("login", error_number=0)
    holder.run_statement("acquire_lock(); writer = open_writer()")
    start_process("node1").run_statement("acquire_lock()")
    holder.send_statement("writer.append_if_missing(make_sample(0))")
    assert holder.read_reply().startswith(f"{TAKEOVER_MESSAGE}, because flock failed")


def test_takeover_is_reported_instead_of_the_error_that_it_causes(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.ENOSYS))
    with pytest.raises(FileNotFoundError), hold_lock(GRID_DIRECTORY):
        Path("missing").unlink()
    with pytest.raises(BenchError, match=TAKEOVER_MESSAGE), hold_lock(GRID_DIRECTORY):
        Path("runs/.demo.lease.token").write_text("token of a successor")
        Path("missing").unlink()


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: append_record(path, "row"),
        lambda path: write_atomically(path, "row"),
        lambda path: remove_temp_files(path.parent),
        truncate_partial_line,
    ],
)
def test_no_file_is_modified_after_takeover(monkeypatch, write_file):
    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.ENOSYS))
    CELL_DIRECTORY.mkdir(parents=True)
    (CELL_DIRECTORY / "journal.jsonl").write_text('"first row"\n"incomplete ro')
    (CELL_DIRECTORY / ".run.json.draft").write_text("{")
    expected_files = read_cell_files()
    with pytest.raises(BenchError, match=TAKEOVER_MESSAGE), hold_lock(GRID_DIRECTORY):
        Path("runs/.demo.lease.token").write_text("token of a successor")
        write_file(CELL_DIRECTORY / "journal.jsonl")
    assert read_cell_files() == expected_files


def test_other_flock_error_is_raised(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), hold_lock(GRID_DIRECTORY):
        pass


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EOPNOTSUPP])
def test_error_names_missing_hard_links(monkeypatch, error_number):
    def fail_link(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.ENOSYS))
    monkeypatch.setattr(os, "link", fail_link)
    with pytest.raises(BenchError, match="supports hard links"), hold_lock(GRID_DIRECTORY):
        pass


@pytest.mark.slow
def test_command_runs_without_flock(tiny_cli, monkeypatch):
    arguments = "method=cale_a", "limit=2", "validation=1"
    expected_output = tiny_cli(*arguments, "out=with_flock").out
    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.ENOLCK))
    assert tiny_cli(*arguments).out == expected_output
    assert list(Path("runs").rglob("*.lease.token"))
    stored_result = tiny_cli(*arguments)
    assert stored_result.out == expected_output
    assert stored_result.loads == 0
    assert "Waiting" not in stored_result.err
