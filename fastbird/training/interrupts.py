"""Putting off Ctrl-C and SIGTERM until a checkpoint can be saved."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second signal acts as it usually would."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}

    def note(number: int, frame: object) -> None:
        asked.set()
        signal.signal(number, usual[signal.Signals(number)])
        log.warning("Saving a checkpoint after this step; interrupt again to stop at once")

    for number in usual:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
