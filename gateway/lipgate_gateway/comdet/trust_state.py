"""The trust state machine of one node. It depends on no detector.

learning    -> trusted      after LEARNING_ROUNDS rounds
trusted     -> suspect      on any evidence
suspect     -> trusted      after RECOVERY_ROUNDS clean rounds, doubled for each earlier suspicion
trusted,
suspect     -> quarantined  on conclusive evidence
quarantined                 is left only through `set_state`, on the operator's request
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, NewType

TrustState = Literal["learning", "trusted", "suspect", "quarantined", "unverified"]
DISTRUSTED_STATES = ("suspect", "quarantined")

# Identifies one kind of evidence. Each detector defines its own codes; their values are stored in snapshots.
EvidenceCode = NewType("EvidenceCode", str)

# Only rounds in which the node was active count towards these durations.
LEARNING_ROUNDS = 24
RECOVERY_ROUNDS = 15
MAX_RECOVERY_DOUBLINGS = 7
SUSPICION_EXPIRY_ROUNDS = 1440  # clean rounds that cancel one earlier suspicion


class Evidence(NamedTuple):
    """A detector's finding against a node, with `text` for the operator.

    Evidence is conclusive if only tampering explains it, and ambiguous if a real event can also produce it.
    """

    text: str
    is_conclusive: bool = False


class TrustTransition(NamedTuple):
    state: TrustState
    reasons: tuple[str, ...]


@dataclass(slots=True)
class TrustStateMachine:
    state: TrustState
    reasons: tuple[str, ...] = ()  # empty unless the state is distrusted
    learning_rounds: int = 0
    clean_rounds: int = 0
    suspicion_count: int = 0

    def advance_round(self, evidence: Collection[Evidence]) -> TrustTransition | None:
        """Count a round in which the node was active, and return the transition that it causes, if any."""
        if self.state == "quarantined":
            return None
        if self.state == "learning":
            self.learning_rounds += 1
            if self.learning_rounds >= LEARNING_ROUNDS:
                return self.set_state("trusted", f"learnt for {LEARNING_ROUNDS} rounds")
            return None
        return self._apply_evidence(evidence) if evidence else self._count_clean_round()

    def set_state(self, state: TrustState, *reasons: str) -> TrustTransition:
        self.state = state
        self.reasons = reasons if state in DISTRUSTED_STATES else ()
        return TrustTransition(state, reasons)

    def reset_counters(self) -> None:
        """Restart the round counts. The state and `suspicion_count` are kept."""
        self.learning_rounds = 0
        self.clean_rounds = 0

    def _apply_evidence(self, evidence: Collection[Evidence]) -> TrustTransition | None:
        self.clean_rounds = 0
        self.reasons = tuple(item.text for item in evidence)
        if any(item.is_conclusive for item in evidence):
            return self.set_state("quarantined", *self.reasons)
        if self.state == "suspect":
            return None
        self.suspicion_count += 1
        return self.set_state("suspect", *self.reasons)

    def _count_clean_round(self) -> TrustTransition | None:
        self.clean_rounds += 1
        if self.state == "suspect":
            doublings = min(max(self.suspicion_count - 1, 0), MAX_RECOVERY_DOUBLINGS)
            if self.clean_rounds >= RECOVERY_ROUNDS << doublings:
                return self.set_state("trusted", f"clean for {self.clean_rounds} rounds")
        elif self.suspicion_count and self.clean_rounds >= SUSPICION_EXPIRY_ROUNDS:
            self.suspicion_count -= 1
            self.clean_rounds = 0
        return None
