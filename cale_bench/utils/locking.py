"""Exclusive locks between processes: flock, or a lease on a file system that does not support it.

A lease expires LEASE_TIMEOUT_SECONDS after the last heartbeat of its holder. A waiter measures that on its
own monotonic clock, so clock skew has no effect. Each lease holder overwrites a token file before it starts
work. A suspended holder that resumes detects a takeover from that file, even before its next heartbeat.
"""

import errno
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import filelock

from cale_bench.utils.errors import BenchError

LEASE_TIMEOUT_SECONDS = 60.0
ENOTSUPP = 524  # internal to Linux and absent from errno, but Cray's DVS returns it
FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, ENOTSUPP}


@dataclass(frozen=True)
class _HeldLock:
    path: Path
    token_path: Path
    token: str | None  # None under flock alone, where the token file must not exist

    def check_token(self) -> None:
        """Raise a BenchError if another process has written the token file."""
        try:
            stored_token = self.token_path.read_text()
        except FileNotFoundError:
            stored_token = None
        if stored_token == self.token:
            return
        if self.token is None:
            cause = "flock failed on its host"
        else:
            cause = f"this process was suspended or stalled for over {LEASE_TIMEOUT_SECONDS:g} s"
        raise BenchError(
            f"another process took over the lock on {self.path}, because {cause}. "
            "Stored rows are kept. Run the command again."
        )


_held_locks: list[_HeldLock] = []


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold the exclusive lock for `path`, after waiting for any other process that holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    token_path = path.absolute().with_name(f".{path.name}.lease.token")
    with ExitStack() as stack:
        flock = _acquire_flock(path)
        if flock is not None:
            stack.callback(flock.release)
        # flock may work on only some of the hosts that mount `path`. After one has used a lease, all do.
        if flock is None or token_path.exists():
            token = uuid4().hex
            held_lock = _HeldLock(path, token_path, token)
            stack.enter_context(_hold_lease(held_lock))
            token_path.write_text(token)
        else:
            held_lock = _HeldLock(path, token_path, token=None)
        _held_locks.append(held_lock)
        stack.callback(_held_locks.remove, held_lock)
        try:
            yield
        except Exception:
            held_lock.check_token()  # report a takeover and not its symptom, such as a deleted temporary file
            raise


@contextmanager
def hold_flock_if_supported(lock_path: str | Path) -> Iterator[None]:
    """Hold flock on `lock_path`, or no lock if flock is unsupported. Use it only for idempotent work."""
    with ExitStack() as stack:
        try:
            # Group-writable, so that accounts which share a cache can wait for each other.
            stack.enter_context(filelock.FileLock(lock_path, mode=0o664, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
        yield


def check_locks() -> None:
    """Raise a BenchError if another process took over a lock of this process. Call it before each write."""
    for held_lock in _held_locks:
        held_lock.check_token()


def _acquire_flock(path: Path) -> filelock.BaseFileLock | None:
    """Return the acquired lock, or None if the file system does not support flock."""
    # filelock's fallback is disabled, because it is a marker file that never expires.
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            print(f"Waiting for another process that is writing {path}", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        if error.errno in FLOCK_UNSUPPORTED_ERRNOS:
            return None
        raise
    return lock


@contextmanager
def _hold_lease(held_lock: _HeldLock) -> Iterator[None]:
    def reacquire_lease(compromise: filelock.LeaseCompromise) -> None:
        """Restart the heartbeat, which filelock stops after a missed timeout even if there was no takeover.

        It runs on the heartbeat thread. If it fails, `check_token` still detects any later takeover.
        """
        with suppress(BenchError, OSError, RuntimeError):  # RuntimeError: the holder has closed the lease
            lease.release(force=True)
            held_lock.check_token()
            lease.acquire_write(blocking=False)

    # SoftFileLease takes over an expired marker only with renameat2(RENAME_EXCHANGE), which NFS rejects.
    # SoftReadWriteLock needs only hard links.
    lease = filelock.SoftReadWriteLock(
        held_lock.path.with_name(f".{held_lock.path.name}.lease"),
        is_singleton=False,
        stale_threshold=LEASE_TIMEOUT_SECONDS,
        heartbeat_interval=LEASE_TIMEOUT_SECONDS / 12,
        poll_interval=LEASE_TIMEOUT_SECONDS / 60,
        on_compromise=reacquire_lease,
    )
    with closing(lease):
        _acquire_lease(lease, held_lock.path)
        yield


def _acquire_lease(lease: filelock.SoftReadWriteLock, path: Path) -> None:
    try:
        lease.acquire_write(blocking=False)
    except filelock.Timeout:
        print(
            f"Waiting for another process that is writing {path}. "
            f"If it was killed, its lease expires in {LEASE_TIMEOUT_SECONDS:g} s.",
            file=sys.stderr,
        )
        lease.acquire_write()
    except (PermissionError, filelock.SoftFileLockProtocolError) as error:
        raise BenchError(
            f"cannot lock {path} ({error}). Without flock, out= must name "
            "a directory that supports hard links and that no other account has written to."
        ) from error
