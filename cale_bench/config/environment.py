"""The resolvers `oc.env` and `now`. They record what a command reads, so that a rerun can read the same."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc


@dataclass
class RecordedInputs:
    variables: dict[str, str | None] = field(default_factory=dict)  # None for a variable that is not set
    time: str | None = None  # in ISO 8601


class Environment:
    """Supplies environment variables and the time. An earlier command's `stored_inputs` take precedence."""

    def __init__(self, stored_inputs: RecordedInputs) -> None:
        self._stored_inputs = stored_inputs
        self._start_time = datetime.now()
        self._is_recording = False
        self.recorded_inputs = RecordedInputs()
        # Outside `activate_resolvers`, these behave as OmegaConf's and Hydra's own.
        OmegaConf.register_new_resolver("oc.env", _resolve_variable, replace=True)
        OmegaConf.register_new_resolver("now", _resolve_time, replace=True, use_cache=True)

    @contextmanager
    def activate_resolvers(self, *, record: bool) -> Iterator[None]:
        """Make the resolvers read this environment. If `record`, add the values to `recorded_inputs`."""
        self._is_recording = record
        token = _active_environment.set(self)
        try:
            yield
        finally:
            _active_environment.reset(token)

    def read_variable(self, name: str) -> str | None:
        value = self._stored_inputs.variables.get(name, os.environ.get(name))
        if self._is_recording:
            self.recorded_inputs.variables[name] = value
        return value

    def read_time(self) -> datetime:
        if not self._is_recording:
            return self._start_time
        self.recorded_inputs.time = self._stored_inputs.time or self._start_time.isoformat()
        return datetime.fromisoformat(self.recorded_inputs.time)


_active_environment: ContextVar[Environment | None] = ContextVar("environment", default=None)


def _resolve_variable(name: str, *default: Any) -> str | None:
    environment = _active_environment.get()
    if environment is None:
        return oc.env(name, *default)
    value = environment.read_variable(name)
    if value is not None:
        return value
    if not default:
        raise KeyError(f"the environment variable {name} is not set")
    return None if default[0] is None else str(default[0])


def _resolve_time(pattern: str) -> str:
    environment = _active_environment.get()
    return (environment.read_time() if environment else datetime.now()).strftime(pattern)
