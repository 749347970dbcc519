"""The interface that the base station and the third-party monitor share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from lipgate_gateway.comdet.events import TrustStateChanged
from lipgate_gateway.comdet.trust_state import TrustState
from lipgate_gateway.comdet.views import Details


class TrustSource(Protocol):
    """Holds the trust states of a set of nodes. Queries raise KeyError for an unknown `name`."""

    def __contains__(self, name: str) -> bool: ...

    def get_state(self, name: str) -> TrustState: ...

    def is_online(self, name: str) -> bool: ...

    def get_reasons(self, name: str) -> tuple[str, ...]:
        """Return why the node is suspect or quarantined."""

    def has_conclusive_evidence(self, name: str) -> bool:
        """Return True if a quarantine, or evidence that only tampering explains, stands against the node."""
        return self.get_state(name) == "quarantined"

    def get_details(self, name: str) -> Details: ...

    def quarantine_node(self, name: str, now: float, reason: str) -> Sequence[TrustStateChanged]: ...

    def release_node(self, name: str, now: float) -> Sequence[TrustStateChanged]:
        """End a quarantine or a suspicion, and discard the node's baselines."""

    def relocate_node(self, name: str, now: float) -> Sequence[TrustStateChanged]:
        """Discard the baselines of a node that the operator has moved. A quarantine remains."""

    def remove_node(self, name: str) -> None: ...

    def create_snapshot(self, name: str) -> dict[str, Any]:
        """Return the node's state and baselines as JSON values."""

    def restore_snapshot(self, name: str, snapshot: Mapping[str, Any], now: float) -> None: ...
