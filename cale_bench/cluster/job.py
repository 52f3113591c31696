"""The callable that a cluster node runs. It has few imports, so that it can set the environment first."""

import os
import sys
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

from submitit.core.utils import UncompletedJobError
from submitit.helpers import Checkpointable

from cale_bench.utils.redaction import RedactedStream
from cale_bench.workers.serialization import deserialize_task, format_remote_error

# The task's return value and None, or None and an error message.
type JobOutcome = tuple[Any, str | None]


@dataclass
class ClusterJob(Checkpointable):
    """A requeued job runs the same task again, which resumes because results are stored incrementally."""

    serialized_task: bytes  # a function of no arguments
    environment: dict[str, str]

    def __call__(self) -> JobOutcome:
        os.environ.update(self.environment)
        with redirect_stderr(RedactedStream(sys.stderr)):
            try:
                return deserialize_task(self.serialized_task)(), None
            except UncompletedJobError:
                return None, "it timed out too many times. Raise cluster.minutes or cluster.requeues."
            except Exception as error:
                message = format_remote_error(error)
                print(f"error: {message}", file=sys.stderr)
                return None, message
