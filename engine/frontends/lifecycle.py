"""What the front ends' processes share as they start and end."""

import logging
import signal
import threading

# A process waits this long before it exits, or callers would see a closed connection and not the error or the 503.
EXIT_DELAY_SECONDS = 2
# `--url` reads this as a reason to try another replica.
SHUTTING_DOWN = "The server is shutting down."
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def show_progress() -> None:
    """Send Spout's own few lines of log to stderr."""
    logger = logging.getLogger("spout")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class Stopping(threading.Event):
    signal: int | None = None
    """The signal that set it, if one did."""

    def handle(self, number: int, _: object) -> None:
        self.signal = number
        self.set()


def stop_requested() -> Stopping:
    """From now on, SIGTERM and Ctrl-C set the returned event, and don't end the process."""
    stopping = Stopping()
    for number in STOP_SIGNALS:
        signal.signal(number, stopping.handle)
    return stopping
