"""The alarm tracker, in virtual time."""

from pathlib import Path

import pytest

from lipgate_gateway.core.alarms import MAX_ATTEMPTS_PER_RULE, Alarm, AlarmFailure, AlarmTracker
from lipgate_gateway.core.receipts import ReadingOrder
from lipgate_gateway.settings import AnnouncementRule

OFFLINE = AlarmFailure("undelivered", "panel is offline")
BLOCKED = AlarmFailure("blocked", "leak is quarantined")


class TrackerHarness:
    """Each attempt ends at once with `failure`, or is played if that is None."""

    def __init__(self, failure=None, **rule_fields):
        self.tracker = AlarmTracker([AnnouncementRule("leak*", "wet", "panel", Path(), above=0.5, **rule_fields)])
        self.failure = failure
        self.now = 0
        self.play_times = []
        self.outcomes = []

    def run_for(self, seconds):
        for _ in range(seconds):
            for alarm in self.tracker.start_attempts(self.now, lambda _alarm: self.failure):
                self.tracker.finish_attempt(alarm, self.now, self.failure)
                if not self.failure:
                    self.play_times.append(self.now)
            self.outcomes += [report.outcome for report in self.tracker.drain_reports()]
            self.now += 1

    def send_readings(self, *values, interval_s=1, **options):
        for value in values:
            self.tracker.observe_reading("leak", {"wet": value}, self.now, **options)
            self.run_for(interval_s)


@pytest.mark.parametrize("failure", [OFFLINE, BLOCKED])
def test_lone_reading_stays_pending_and_is_reported_once(failure):
    harness = TrackerHarness(failure)
    harness.send_readings(1, interval_s=3600)
    assert [alarm.failure for alarm in harness.tracker.list_unheard()] == [failure]
    harness.failure = None
    harness.run_for(600)
    assert (harness.play_times, harness.outcomes) == ([3600], [failure.outcome, "played"])
    assert harness.tracker.list_unheard() == []


def test_alarm_whose_condition_ends_first_is_reported_and_not_played():
    harness = TrackerHarness(OFFLINE)
    harness.send_readings(1, 0)
    harness.failure = None
    harness.run_for(600)
    assert (harness.play_times, harness.outcomes) == ([], ["undelivered", "missed"])


def test_flapping_reading_is_played_again_only_after_quiet_seconds():
    harness = TrackerHarness()
    harness.send_readings(1, 0, 1, 0, 1)
    harness.run_for(600)
    assert (harness.play_times, harness.outcomes) == ([0, 60], ["played", "played"])


def test_flapping_during_an_outage_is_reported_once_in_quiet_seconds():
    harness = TrackerHarness(OFFLINE)
    harness.send_readings(*[1, 0] * 20, 1)
    assert harness.outcomes == ["undelivered", "missed"]
    harness.run_for(600)
    assert harness.outcomes == ["undelivered", "missed", "undelivered"]


def test_brief_event_between_two_polls_is_played():
    harness = TrackerHarness()
    harness.send_readings(1, 0, interval_s=0)
    harness.run_for(9)
    assert harness.play_times == [0]


def test_repeat_follows_a_later_reading():
    harness = TrackerHarness(repeat_seconds=20)
    harness.send_readings(*[1] * 4, interval_s=15)
    harness.run_for(600)
    assert (harness.play_times, harness.outcomes) == ([0, 30], ["played"])


@pytest.mark.parametrize(
    ("ages_and_values", "expected_outcomes"),
    [
        ([(900, 1)], ["played"]),
        ([(900, 1), (600, 0)], ["missed"]),
        ([(600, 0), (900, 1), (960, 1)], ["missed"]),
        ([(600, 1), (900, 0), (960, 1)], ["played"]),
    ],
)
def test_late_readings_are_judged_in_the_order_of_measurement(ages_and_values, expected_outcomes):
    harness = TrackerHarness()
    for age_s, value in ages_and_values:
        harness.send_readings(value, interval_s=0, age_s=age_s)
    harness.run_for(9)
    assert harness.outcomes == expected_outcomes


def test_late_reading_that_separates_two_alarms_raises_the_second():
    harness = TrackerHarness()
    harness.send_readings(1, 1, interval_s=600)
    harness.send_readings(0, age_s=700)
    harness.send_readings(0, age_s=760, interval_s=600)
    assert (harness.play_times, harness.outcomes) == ([0, 1200], ["played", "played"])


def test_late_reading_does_not_end_a_restored_alarm_that_a_newer_reading_confirmed():
    harness = TrackerHarness(OFFLINE)
    tracker = harness.tracker
    tracker.restore_alarm(Alarm(0, tracker.rules[0], "leak", 1.0, ReadingOrder(-600), 0), is_pending=True)
    tracker.restore_reading("leak", {"wet": 1}, measured_at=-60)
    harness.run_for(1)
    harness.send_readings(0, age_s=300)
    harness.failure = None
    harness.run_for(9)
    assert harness.outcomes == ["undelivered", "played"]


def test_reading_ids_order_readings_that_are_close_in_time():
    harness = TrackerHarness(OFFLINE)
    harness.send_readings(1, interval_s=0, reading_id=8)
    harness.send_readings(0, reading_id=7)
    assert len(harness.tracker.list_unheard()) == 1


def test_many_alarms_take_turns_and_those_that_wait_are_reported():
    harness = TrackerHarness()
    tracker = harness.tracker
    for index in range(20):
        tracker.observe_reading(f"leak-{index}", {"wet": 1}, 0)
    attempts = tracker.start_attempts(0, lambda _alarm: None)
    assert len(attempts) == MAX_ATTEMPTS_PER_RULE
    harness.run_for(9)
    assert len(tracker.list_unheard()) == 20 - MAX_ATTEMPTS_PER_RULE
    for alarm in attempts:
        tracker.finish_attempt(alarm, harness.now)
    harness.run_for(9)
    assert harness.outcomes.count("played") == 20
