"""What the front ends' processes share as they start and end."""

import logging
import signal
import threading

# A process waits this long before it exits, or callers would see a closed connection and not the error or the 503.
EXIT_DELAY_SECONDS = 2
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def show_progress() -> None:
    """Send Spout's own few lines of log to stderr."""
    logger = logging.getLogger("spout")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def stop_requested() -> threading.Event:
    """From now on, SIGTERM and Ctrl-C set the returned event, and don't end the process."""
    stopping = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stopping.set())
    return stopping
