"""The signals that `serve` heeds."""

import signal


class Signals:
    """Ctrl-C and the first SIGTERM raise `KeyboardInterrupt`, which Ray's calls let through."""

    def __init__(self) -> None:
        self.terminated = False
        self.hung_up = False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, self._terminate)
        signal.signal(signal.SIGHUP, self._hang_up)

    def _terminate(self, *_: object) -> None:
        if not self.terminated:
            self.terminated = True
            raise KeyboardInterrupt

    def _hang_up(self, *_: object) -> None:
        self.hung_up = True
