"""Intruder alarms: signs of a sender that holds no key. They are never evidence against a node."""

from lipgate_gateway.comdet.events import IntruderAlarm

ALARM_INTERVAL_ROUNDS = 60  # minimum, for one name
MAX_ALARMS_PER_ROUND = 256
MAX_TRACKED_NAMES = 4096
CONFIRMATION_ROUNDS = 12  # within which a second witness must confirm a report


class IntruderAlarmQueue:
    """Rate-limits alarms, in bounded memory."""

    def __init__(self) -> None:
        self._last_alarm_rounds: dict[str, int] = {}
        self._unverified_reports: dict[str, tuple[str, int]] = {}  # name -> (witness, round)
        self._pending_reasons: dict[str, str] = {}
        self._round_index = 0
        self._alarm_count = 0

    def raise_alarm(self, name: str, reason: str, round_index: int) -> None:
        if round_index != self._round_index:
            self._round_index = round_index
            self._alarm_count = 0
        elapsed_rounds = round_index - self._last_alarm_rounds.get(name, -ALARM_INTERVAL_ROUNDS)
        if self._alarm_count < MAX_ALARMS_PER_ROUND and elapsed_rounds >= ALARM_INTERVAL_ROUNDS:
            self._alarm_count += 1
            _insert_bounded(self._last_alarm_rounds, name, round_index)
            self._pending_reasons[name] = reason

    def add_unverified_report(self, name: str, witness_name: str, reason: str, round_index: int) -> None:
        """Record one witness's report, and raise an alarm if it confirms another witness's."""
        previous_witness, previous_round = self._unverified_reports.get(name, (witness_name, 0))
        if previous_witness != witness_name and round_index - previous_round <= CONFIRMATION_ROUNDS:
            self.raise_alarm(name, f"{previous_witness} and {witness_name} {reason}", round_index)
        _insert_bounded(self._unverified_reports, name, (witness_name, round_index))

    def drain_alarms(self, now: float) -> list[IntruderAlarm]:
        alarms = [IntruderAlarm(name, now, reason) for name, reason in self._pending_reasons.items()]
        self._pending_reasons.clear()
        return alarms


def _insert_bounded[Value](cache: dict[str, Value], name: str, value: Value) -> None:
    """Insert as the newest entry, and evict the oldest beyond MAX_TRACKED_NAMES."""
    cache.pop(name, None)
    cache[name] = value
    if len(cache) > MAX_TRACKED_NAMES:
        del cache[next(iter(cache))]
