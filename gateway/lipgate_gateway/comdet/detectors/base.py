"""The interface between the base station and a detector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from lipgate_gateway.comdet.events import AuthenticatedMessage
from lipgate_gateway.comdet.node_state import NodeState


class DetectorContext(NamedTuple):
    nodes: Mapping[str, NodeState]  # a live view of the enrolled nodes
    round_seconds: float
    format_time: Callable[[float], str]  # for evidence texts
    authenticated: bool  # False for recorded traces


class Detector(Protocol):
    """Keeps its own state for each node, and sets or deletes its own codes in `NodeState.evidence`.

    Every method has a default that does nothing, so a subclass overrides only those that it needs.
    """

    def observe_message(self, node: NodeState, message: AuthenticatedMessage, now: float, is_current: bool) -> None:
        """Process a reading or beacon. `is_current` is False if it arrived late or out of order."""
        return

    def observe_link_changes(self, senders: Sequence[NodeState]) -> None:
        """Process the senders for which one report showed a significant change; see `update_links`."""
        return

    def close_round(self, round_index: int, now: float) -> None:
        """Update the evidence. The trust states advance after all detectors have run."""
        return

    def update_node(self, node: NodeState) -> None:
        """Process a change of the node's trust state, position or room."""
        return

    def reset_node(self, node: NodeState) -> None:
        """Discard all state for the node, which is about to be learnt again or removed."""
        return

    def get_coverage(self, node: NodeState) -> dict[str, bool]:
        """Return, for each label in `Details.detectors` that this detector owns, whether it covers the node now."""
        return {}

    def create_snapshot(self, node: NodeState) -> dict[str, Any]:
        """Return JSON values to merge into the node's snapshot, under keys that only this detector uses."""
        return {}

    def restore_snapshot(self, node: NodeState, snapshot: Mapping[str, Any], round_index: int, now: float) -> None:
        """Restore from the node's whole snapshot. `node.evidence` has already been restored."""
        return
