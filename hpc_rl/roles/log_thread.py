"""Logging from an event loop: a thread writes the log, which is on the shared filesystem."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue


@contextmanager
def logging_in_a_thread() -> Iterator[None]:
    """All that was logged has been written when the block ends."""
    root = logging.getLogger()
    handlers, queue = root.handlers, SimpleQueue[logging.LogRecord]()
    listener = QueueListener(queue, *handlers, respect_handler_level=True)

    def restore() -> None:
        root.handlers = handlers

    root.handlers = [QueueHandler(queue)]
    # A child that the user's code forks has no such thread.
    os.register_at_fork(after_in_child=restore)
    listener.start()
    try:
        yield
    finally:
        restore()
        listener.stop()
