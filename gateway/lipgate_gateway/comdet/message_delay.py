"""Estimates how late a node's messages arrive, from their authenticated uptimes."""

from dataclasses import dataclass

from lipgate_gateway.comdet.events import AuthenticatedMessage

MAX_CLOCK_DRIFT = 0.015  # fraction by which a node's clock may run slow without appearing late
MAX_LATE_CLOCK_DRIFT = 0.0003  # allowed once messages are late, so that a constant delay remains late
MAX_DELAY_ROUNDS = 2.0  # a later reading cannot be compared with those of its peers
MAX_LATE_ROUNDS = 32
UNPROVEN_STOPS = 2  # the proof of a stop arrives only after the messages of the next two wake-ups


@dataclass(slots=True)
class DelayEstimator:
    """Times are stored in rounds, except `session_start`, which only identifies and orders the sessions."""

    session_start: float | None = None
    newest_counter: int = -1
    boot_time: float = 0.0  # arrival time minus uptime, of the session's fastest message
    last_arrival: float = 0.0
    stopped_rounds: float = 0.0  # the longest time for which the session's clock provably stopped, as in sleep
    late_rounds: int = 0  # rounds with a late message, minus the number of timely messages
    last_message_round: int | None = None

    @property
    def is_timely(self) -> bool:
        """False when messages have been too late to evaluate for MAX_LATE_ROUNDS rounds."""
        return self.late_rounds < MAX_LATE_ROUNDS

    def measure_delay(self, message: AuthenticatedMessage, now: float, round_seconds: float) -> float:
        """Return how many rounds longer `message` took to arrive than the fastest message of its session."""
        arrival = now / round_seconds
        session_start = message.session_start
        apparent_boot_time = arrival - message.uptime / round_seconds
        if session_start == self.session_start:
            if apparent_boot_time < self.boot_time:
                self.boot_time = apparent_boot_time
            if message.counter > self.newest_counter:
                self.newest_counter = message.counter
        elif self.session_start is None or session_start > self.session_start:
            self.session_start = session_start
            self.newest_counter = message.counter
            self.boot_time = arrival - max(message.uptime, message.join_uptime) / round_seconds
            self.last_arrival = arrival
            self.stopped_rounds = 0.0
        delay = apparent_boot_time - self.boot_time
        if delay > 0:
            elapsed_rounds = arrival - self.last_arrival
            max_drift = MAX_CLOCK_DRIFT * elapsed_rounds
            if delay - max_drift >= MAX_DELAY_ROUNDS:
                max_drift = MAX_LATE_CLOCK_DRIFT * elapsed_rounds
            drift = delay if delay < max_drift else max_drift
            self.boot_time += drift
            delay -= drift + UNPROVEN_STOPS * self.stopped_rounds
        self.last_arrival = arrival
        return delay

    def bound_boot_time(self, session_start: float, min_boot_time: float) -> None:
        """Raise `boot_time` to a proven lower bound, which corrects for a clock that stops during sleep."""
        if session_start == self.session_start and min_boot_time > self.boot_time:
            if min_boot_time - self.boot_time > max(self.stopped_rounds, MAX_DELAY_ROUNDS / UNPROVEN_STOPS):
                self.stopped_rounds = min_boot_time - self.boot_time
            self.boot_time = min_boot_time

    def update_late_rounds(self, is_late: bool, round_index: int) -> bool:
        """Count a message, before `last_message_round` is updated. Return True if it warrants an alarm."""
        if not is_late:
            self.late_rounds = max(self.late_rounds - 1, 0)
        elif round_index != self.last_message_round:
            self.late_rounds = min(self.late_rounds + 1, 2 * MAX_LATE_ROUNDS)
            return not self.is_timely
        return False
