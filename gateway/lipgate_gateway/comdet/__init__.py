"""ComDet's base station: detects compromised nodes, and keeps each node's trust state."""

from lipgate_gateway.comdet.base_station import BaseStation
from lipgate_gateway.comdet.detectors.sensor_readings.quantities import QuantityKind, classify_quantity
from lipgate_gateway.comdet.events import (
    AuthenticatedMessage,
    ComDetEvent,
    IntruderAlarm,
    Position,
    PresenceChanged,
    ReportEntry,
    TrustStateChanged,
)
from lipgate_gateway.comdet.trust_source import TrustSource
from lipgate_gateway.comdet.trust_state import DISTRUSTED_STATES, LEARNING_ROUNDS, TrustState
from lipgate_gateway.comdet.views import Details, ReadingView, WitnessView

__all__ = [
    "DISTRUSTED_STATES",
    "LEARNING_ROUNDS",
    "AuthenticatedMessage",
    "BaseStation",
    "ComDetEvent",
    "Details",
    "IntruderAlarm",
    "Position",
    "PresenceChanged",
    "QuantityKind",
    "ReadingView",
    "ReportEntry",
    "TrustSource",
    "TrustState",
    "TrustStateChanged",
    "WitnessView",
    "classify_quantity",
]
