"""ComDet's base station: passes messages and reports to the detectors, and their evidence to the trust states."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any

from lipgate_errors import InputError
from lipgate_gateway.comdet import link_baselines, snapshots
from lipgate_gateway.comdet.alarms import IntruderAlarmQueue
from lipgate_gateway.comdet.detectors import create_detectors
from lipgate_gateway.comdet.detectors.base import Detector, DetectorContext
from lipgate_gateway.comdet.detectors.quorum import is_witnessed
from lipgate_gateway.comdet.events import (
    AuthenticatedMessage,
    ComDetEvent,
    Position,
    PresenceChanged,
    ReportEntry,
    TrustStateChanged,
)
from lipgate_gateway.comdet.message_delay import MAX_DELAY_ROUNDS, DelayEstimator
from lipgate_gateway.comdet.node_state import (
    MAX_DIGEST_COUNT,
    MIN_BASELINE_SAMPLES,
    MIN_DIGEST_COUNT,
    NodeState,
    RadioLinkState,
)
from lipgate_gateway.comdet.trust_state import TrustState, TrustStateMachine, TrustTransition
from lipgate_gateway.comdet.views import Details, build_witness_view
from lipgate_link.watcher import CONTESTED, DROP, ECHO, IDLE, POWER, RATE, Watcher

MAX_ROUND_SECONDS = 1e9
ROUND_END_TOLERANCE = 1e-6  # fraction of a round; absorbs floating-point error
OFFLINE_TIMEOUT_PERIODS = 12
REPORT_HOLDOFF_ROUNDS = 6  # after a reset, while the node's watcher may still describe its previous position
COVERAGE_ORDER = ("readings", "power", "rate", "forwarding")


class BaseStation:
    """A `TrustSource` for enrolled nodes. It does no I/O: the caller passes the time and collects `poll_events`.

    `format_time` formats a time for evidence texts. `authenticated=False` is for recorded traces, whose packets
    cannot be authenticated. Methods raise KeyError for a name that is not enrolled.
    """

    def __init__(
        self,
        round_seconds: float = 60.0,
        format_time: Callable[[float], str] = "t = {:.0f} s".format,
        *,
        authenticated: bool = True,
    ) -> None:
        if not 0 < round_seconds < MAX_ROUND_SECONDS:
            raise InputError(f"round_seconds must be above 0 and below {MAX_ROUND_SECONDS:g}, not {round_seconds}")
        self.round_seconds = round_seconds
        self.round_index = 1
        self._authenticated = authenticated
        self._last_poll_time = 0.0
        self._round_end_time: float | None = None
        self._nodes: dict[str, NodeState] = {}
        self._hosted_watchers: dict[str, Watcher] = {}
        self._active_watchers: dict[str, Watcher] = {}  # hosted watchers with input in this round
        self._detectors = create_detectors(DetectorContext(self._nodes, round_seconds, format_time, authenticated))
        # Messages are the most frequent input, so detectors that ignore them are not called.
        self._message_observers = [
            detector.observe_message
            for detector in self._detectors
            if type(detector).observe_message is not Detector.observe_message
        ]
        self._alarms = IntruderAlarmQueue()
        self._events: list[ComDetEvent] = []

    # Enrolment

    def enrol_node(
        self, name: str, *, has_radio: bool = True, position: Position | None = None, room: str = ""
    ) -> None:
        """Add a node, or update the position and room of an enrolled one, keeping its state and baselines.

        A node without a radio, such as a voice service, has no learning phase. Raises InputError if `has_radio`
        differs from the enrolled value.
        """
        node = self._nodes.get(name)
        if node is None:
            trust = TrustStateMachine(_get_initial_state(has_radio))
            self._nodes[name] = NodeState(name, trust, has_radio, position, room)
            return
        if node.has_radio != has_radio:
            raise InputError(f"{name} is enrolled as another kind of device; remove it first")
        node.position = position
        node.room = room
        self._notify_detectors(node)

    def remove_node(self, name: str) -> None:
        if node := self._nodes.get(name):
            self._reset_node(node)
            del self._nodes[name]

    def __contains__(self, name: str) -> bool:
        return name in self._nodes

    # Input

    def receive_message(self, name: str, now: float, message: AuthenticatedMessage) -> None:
        node = self._nodes[name]
        round_index = self.round_index
        node.last_seen = now
        if node.last_active_round != round_index or not node.is_online:
            self._mark_online(node, now)
        delay = node.delay
        delay_rounds = delay.measure_delay(message, now, self.round_seconds)
        is_late = delay_rounds >= MAX_DELAY_ROUNDS
        if self._authenticated:
            node.digest_rounds[message.digest] = round_index - int(delay_rounds) if delay_rounds >= 1 else round_index
            if len(node.digest_rounds) > MIN_DIGEST_COUNT:
                node.evict_old_digest(round_index)
        if (is_late or delay.late_rounds) and delay.update_late_rounds(is_late, round_index):
            # The cause may be the broker or the node, so this is an alarm and not evidence.
            symptom = f"its messages come {delay_rounds * self.round_seconds:.0f} s late, too late to evaluate"
            self._alarms.raise_alarm(name, f"{symptom}: they are held back, or its clock is false", round_index)
        delay.last_message_round = round_index
        is_current = not is_late and message.counter == delay.newest_counter
        for observe_message in self._message_observers:
            observe_message(node, message, now, is_current)

    def receive_resent_reading(self, name: str, now: float, digest: int) -> None:
        """Record a reading that is resent or out of order. Witnesses may cite it, but no detector evaluates it."""
        node = self._nodes[name]
        self._mark_online(node, now)
        if len(node.digest_rounds) > MIN_DIGEST_COUNT:
            node.evict_old_digest(self.round_index)
        if len(node.digest_rounds) < MAX_DIGEST_COUNT // 2:  # so that a backlog cannot evict the live digests
            node.digest_rounds[digest] = self.round_index

    def synchronise_clock(self, name: str, session_start: float, uptime: float, min_time: float) -> None:
        """Record proof that the node's clock read `uptime` no earlier than `min_time`, in the given session."""
        self._nodes[name].delay.bound_boot_time(session_start, (min_time - uptime) / self.round_seconds)

    def record_activity(self, name: str, now: float) -> None:
        """Record an authenticated packet that is neither a reading nor a beacon."""
        self._mark_online(self._nodes[name], now)

    def receive_report(self, witness_name: str, entries: Sequence[tuple[str, int, tuple[int, ...], str]]) -> None:
        """Apply an authenticated report from a node's watcher. Each entry has the fields of `ReportEntry`."""
        nodes = self._nodes
        witness = nodes[witness_name]
        if witness.trust.state == "quarantined" or self.round_index < witness.first_report_round:
            return
        known_entries = []
        for entry in starmap(ReportEntry, entries[: link_baselines.MAX_LINKS_PER_NODE]):
            sender = nodes.get(entry.sender)
            if sender is None:
                if not entry.findings & IDLE:
                    self._add_unverified_report(entry.sender, witness, "hear a name that is not enrolled")
            elif sender.has_radio and sender is not witness:
                known_entries.append((sender, entry))
                if sender.has_just_booted:  # which explains a decreasing counter
                    entry.findings &= ~(CONTESTED | ECHO)
                elif entry.findings & ECHO:
                    self._add_unverified_report(entry.sender, witness, "hear forged or replayed packets under its name")
        if senders := link_baselines.update_links(witness, known_entries, self.round_index, self._authenticated):
            for detector in self._detectors:
                detector.observe_link_changes(senders)

    def receive_overheard_packets(self, witness_name: str, packets: Iterable[tuple[str, int, int, int]]) -> None:
        """Run a watcher on behalf of a node, on its `(sender, rssi, digest, counter)` tuples."""
        if witness_name not in self._hosted_watchers:
            self._hosted_watchers[witness_name] = Watcher(witness_name)
        watcher = self._active_watchers[witness_name] = self._hosted_watchers[witness_name]
        for packet in packets:
            watcher.hear(*packet)

    def report_intruder(self, name: str, reason: str) -> None:
        """Raise a rate-limited alarm for a forged or replayed packet under `name`, which need not be enrolled."""
        self._alarms.raise_alarm(name, reason, self.round_index)

    def _add_unverified_report(self, name: str, witness: NodeState, reason: str) -> None:
        if witness.witness_weight:
            self._alarms.add_unverified_report(name, witness.name, reason, self.round_index)

    def _mark_online(self, node: NodeState, now: float) -> None:
        node.last_seen = now
        if node.last_active_round != self.round_index:
            node.mark_active(self.round_index)
        if not node.is_online:
            node.is_online = True
            if node.trust.state != "learning":
                node.outage_round = self.round_index
            self._events.append(PresenceChanged(node.name, True, now))

    # Rounds

    def poll_events(self, now: float) -> list[ComDetEvent]:
        """Close the round if it has ended, and return all events since the previous call."""
        self._last_poll_time = now
        if self._round_end_time is None:
            self._round_end_time = now + self.round_seconds
        elif now >= self._round_end_time - ROUND_END_TOLERANCE * self.round_seconds:
            elapsed_rounds = max(1, (now - self._round_end_time) // self.round_seconds + 1)
            self._round_end_time += self.round_seconds * elapsed_rounds
            self._close_round(now)
        events = [*self._events, *self._alarms.drain_alarms(now)]
        self._events.clear()
        return events

    def _close_round(self, now: float) -> None:
        """Only nodes that were active in this round advance, so an outage changes no baseline or trust state."""
        for witness_name, watcher in self._active_watchers.items():
            self.receive_report(witness_name, watcher.close_round())
        self._active_watchers.clear()
        round_index = self.round_index
        for detector in self._detectors:
            detector.close_round(round_index, now)
        for node in self._nodes.values():
            if node.last_active_round != round_index and node.is_online:
                self._check_offline_timeout(node, now)
        for node in self._nodes.values():
            trust = node.trust
            is_learning = trust.state == "learning"
            if node.last_active_round != round_index or not (node.evidence or trust.suspicion_count or is_learning):
                continue
            if is_learning and node.evidence:  # its behaviour changed during learning
                self._reset_node(node)
            elif transition := trust.advance_round(node.evidence.values()):
                self._events.append(self._publish_transition(node, transition, now))
        self.round_index += 1

    def _check_offline_timeout(self, node: NodeState, now: float) -> None:
        period_seconds = node.message_period * self.round_seconds
        if node.last_seen is not None and now - node.last_seen > OFFLINE_TIMEOUT_PERIODS * period_seconds:
            node.is_online = False
            self._events.append(PresenceChanged(node.name, False, now))

    def _publish_transition(self, node: NodeState, transition: TrustTransition, now: float) -> TrustStateChanged:
        self._notify_detectors(node)
        return TrustStateChanged(node.name, transition.state, now, transition.reasons)

    def _notify_detectors(self, node: NodeState) -> None:
        for detector in self._detectors:
            detector.update_node(node)

    def _reset_node(self, node: NodeState) -> None:
        """Discard the node's evidence and everything that was learnt about it."""
        link_baselines.reset_links(node)
        for detector in self._detectors:
            detector.reset_node(node)
        self._hosted_watchers.pop(node.name, None)
        self._active_watchers.pop(node.name, None)
        node.trust.reset_counters()
        node.evidence.clear()
        node.digest_rounds.clear()
        node.delay = DelayEstimator(last_message_round=node.delay.last_message_round)
        node.first_report_round = self.round_index + REPORT_HOLDOFF_ROUNDS

    # Operator actions

    def quarantine_node(self, name: str, now: float, reason: str = "by the operator") -> list[TrustStateChanged]:
        node = self._nodes[name]
        if node.trust.state == "quarantined":
            return []
        return [self._publish_transition(node, node.trust.set_state("quarantined", reason), now)]

    def release_node(self, name: str, now: float, reason: str = "released by the operator") -> list[TrustStateChanged]:
        """End a quarantine or a suspicion, and restart learning."""
        node = self._nodes[name]
        self._reset_node(node)
        return [self._publish_transition(node, node.trust.set_state(_get_initial_state(node.has_radio), reason), now)]

    def relocate_node(
        self, name: str, now: float, position: Position | None = None, room: str | None = None
    ) -> list[TrustStateChanged]:
        """Restart learning, at the new `position` and `room` if given. A quarantine remains."""
        node = self._nodes[name]
        node.position = position or node.position
        if room is not None:
            node.room = room
        if node.trust.state != "quarantined":
            return self.release_node(name, now, "moved by the operator")
        self._reset_node(node)
        return []

    # Queries

    def get_state(self, name: str) -> TrustState:
        return self._nodes[name].trust.state

    def get_reasons(self, name: str) -> tuple[str, ...]:
        return self._nodes[name].trust.reasons

    def has_conclusive_evidence(self, name: str) -> bool:
        node = self._nodes[name]
        return node.trust.state == "quarantined" or any(item.is_conclusive for item in node.evidence.values())

    def is_online(self, name: str) -> bool:
        return self._nodes[name].is_online

    def is_timely(self, name: str) -> bool:
        """Return False if the node's messages have persistently arrived too late to evaluate."""
        return self._nodes[name].delay.is_timely

    def is_witnessed(self, name: str) -> bool:
        """Return True if three neighbours have learnt the node's RSSI, and all but one of three still report it."""
        return is_witnessed(self._nodes[name])

    def list_flagged_links(self) -> list[tuple[str, str]]:
        """Return, sorted, each `(witness, sender)` for which the witness currently reports an anomaly."""
        pairs: set[tuple[str, str]] = set()
        for name, node in self._nodes.items():
            for witness_name in self._detectors.witness_consensus.get_supporting_witnesses(node):
                pairs.add((witness_name, name))
            for witness_name, link in node.witness_links.items():
                if link.findings and self._reports_anomaly(link):
                    pairs.add((witness_name, name))
        return sorted(pair for pair in pairs if pair[0] in self._nodes)

    def get_details(self, name: str) -> Details:
        node = self._nodes[name]
        coverage = dict.fromkeys(COVERAGE_ORDER, False)
        for detector in self._detectors:
            coverage |= detector.get_coverage(node)
        coverage["rules"] = True  # the watchers' NEW and ECHO rules need no baseline
        supporting_names = self._detectors.witness_consensus.get_supporting_witnesses(node)
        return Details(
            name=name,
            state=node.trust.state,
            online=node.is_online,
            witnessed=is_witnessed(node),
            reasons=node.trust.reasons,
            reputation=node.reputation,
            last_seen=node.last_seen,
            detectors=tuple(label for label, is_covered in coverage.items() if is_covered),
            witnesses=tuple(
                build_witness_view(link, witness_name in supporting_names or self._reports_anomaly(link))
                for witness_name, link in node.witness_links.items()
            ),
            readings=self._detectors.sensor_readings.build_views(node),
        )

    def _reports_anomaly(self, link: RadioLinkState) -> bool:
        if link.findings & POWER and link.sample_count > MIN_BASELINE_SAMPLES and abs(link.residual) >= link.margin:
            return True
        if link.findings & RATE and self._detectors.message_rate.has_anomalous_windows(link.sender):
            return True
        return bool(link.findings & DROP)

    # Persistence

    def create_snapshot(self, name: str) -> dict[str, Any]:
        """Return the node's state and baselines as JSON values."""
        node = self._nodes[name]
        snapshot = snapshots.serialise_node(node)
        for detector in self._detectors:
            snapshot |= detector.create_snapshot(node)
        return snapshot

    def restore_snapshot(self, name: str, snapshot: Mapping[str, Any], now: float | None = None) -> None:
        """Restore a node without ending a quarantine. Enrol all nodes first, since baselines refer to other nodes.

        Raises InputError if `snapshot` has an unknown format.
        """
        node = self._nodes[name]
        snapshots.restore_node(node, snapshot, self._nodes, self.round_index)
        for detector in self._detectors:
            detector.restore_snapshot(node, snapshot, self.round_index, self._last_poll_time if now is None else now)


def _get_initial_state(has_radio: bool) -> TrustState:
    return "learning" if has_radio else "trusted"
