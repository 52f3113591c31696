"""Re-raises a KeyboardInterrupt that Python would otherwise discard."""

import sys
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

RERAISE_DELAY_SECONDS = 0.1  # without a delay, the interrupt would be raised inside the hook


@contextmanager
def reraise_swallowed_interrupts() -> Iterator[None]:
    """Interrupt the main thread again if Ctrl-C arrives during a finalizer.

    Python only prints an exception that a finalizer raises, and importing torch runs many finalizers.
    """
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            Timer(RERAISE_DELAY_SECONDS, interrupt_main).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
