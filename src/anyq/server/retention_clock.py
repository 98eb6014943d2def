"""The time by which history is pruned. A system clock that is set wrong must not destroy records."""

import threading
import time

CATCH_UP_RATE = 4  # Seconds for each second that the server runs.


class RetentionClock:
    """It follows the system clock at a limited rate, and carries on from where the last server left it."""

    def __init__(self, start: float) -> None:
        self._time = start
        self._read_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            read_at = time.clock_gettime(time.CLOCK_BOOTTIME)
            most_s = CATCH_UP_RATE * (read_at - self._read_at)
            self._read_at = read_at
            self._time += max(-most_s, min(most_s, time.time() - self._time))
            return self._time
