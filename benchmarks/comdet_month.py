"""A simulated month of an honest building, with alarm rules on its readings. Used by `comdet.py`."""

from collections import Counter
from pathlib import Path

from lipgate_gateway.comdet import DISTRUSTED_STATES, AuthenticatedMessage
from lipgate_gateway.core.alarms import AlarmFailure, AlarmTracker, is_condition_met
from lipgate_gateway.settings import AnnouncementRule
from lipgate_sim.model.benign_events import ALARM_QUANTITY
from lipgate_sim.model.environment import ROUNDS_PER_DAY
from lipgate_sim.runners.virtual_time import Simulation
from lipgate_sim.scenario import Scenario

NODE_COUNT = 26  # the smallest fleet with a full set of everyday events, which makes them twice as dense as usual
RULES = [
    AnnouncementRule("*", ALARM_QUANTITY, "panel", Path("smoke.wav"), equals=1),
    AnnouncementRule("*", "temperature", "panel", Path("freezer.wav"), above=-12, below=-5),
]


class AlarmAudit:
    """Passes every reading to the gateway's alarm logic, and checks that each alarm condition is reported.

    The radio model has no acknowledgements. This stands in for them: a reading that was lost, or sent during an
    outage, arrives in the next round in which the gateway receives its node.
    """

    def __init__(self, simulation):
        self.outcomes = Counter()
        self.condition_count = 0
        self.unreported = Counter()  # conditions without a report, by rule index and node
        self._simulation = simulation
        self._tracker = AlarmTracker(RULES)
        self._backlogs = {}
        self._active_conditions = set()

    def record_sent_readings(self, messages):
        for name, message in messages:
            self._backlogs.setdefault(name, []).append((self._simulation.now, message.values))
            for rule_index, rule in enumerate(RULES):
                if rule.reading not in message.values:
                    continue
                if not is_condition_met(rule, message.values[rule.reading]):
                    self._active_conditions.discard((rule_index, name))
                elif (rule_index, name) not in self._active_conditions:
                    self._active_conditions.add((rule_index, name))
                    self.condition_count += 1
                    self.unreported[rule_index, name] += 1

    def deliver_messages(self, messages):
        now = self._simulation.now
        for name in dict.fromkeys(name for name, payload in messages if isinstance(payload, AuthenticatedMessage)):
            for measured_at, values in self._backlogs.pop(name, ()):
                self._tracker.observe_reading(name, values, now, now - measured_at)
        for alarm in self._tracker.start_attempts(now, self._find_obstacle):
            self._tracker.finish_attempt(alarm, now, self._find_obstacle(alarm))
        for report in self._tracker.drain_reports():
            self.outcomes[report.outcome] += 1
            key = (report.alarm.rule_index, report.alarm.node)
            self.outcomes["covered by another report"] += max(self.unreported.pop(key, 0) - 1, 0)
        return messages

    def _find_obstacle(self, alarm):
        is_blocked = self._simulation.base_station.has_conclusive_evidence(alarm.node)
        return AlarmFailure("blocked", "conclusive evidence") if is_blocked else None


def run_honest_building(seed, day_count):
    simulation = Simulation(Scenario(NODE_COUNT, attack="none", seed=seed, rounds=day_count * ROUNDS_PER_DAY))
    audit = AlarmAudit(simulation)
    simulation.on_send = audit.record_sent_readings
    simulation.broker = audit.deliver_messages
    result = simulation.run()
    final_states = map(simulation.base_station.get_state, result.honest_names)
    return {
        "quarantines": sum(change.state == "quarantined" for change in result.state_changes),
        "suspicions": [
            f"{change.node}: {change.reasons[0]}" for change in result.state_changes if change.state == "suspect"
        ],
        "percent_distrusted": round(100 * result.distrusted_fraction, 4),
        "distrusted_at_end": sum(state in DISTRUSTED_STATES for state in final_states),
        "intruder_alarms": len(result.alarms),
        "alarm_conditions": audit.condition_count,
        "alarm_outcomes": dict(audit.outcomes),
        "alarms_unreported": audit.unreported.total(),
    }
