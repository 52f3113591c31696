"""Reads and restores the global random number generators of Python, NumPy and torch."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def serialize_random_state() -> bytes:
    """Return a value that changes whenever one of the global generators is used."""
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch_states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *cuda_states)]
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_states))


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the state of every global generator on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cuda_devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(cuda_devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
