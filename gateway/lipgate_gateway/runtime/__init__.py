"""The engine joined to its storage. `gateway_runtime` dispatches events to `device_state` and `persistence`."""

from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.runtime.gateway_runtime import GatewayRuntime
from lipgate_gateway.runtime.interfaces import RuntimeObserver

__all__ = ["DISTRUSTED_STATES", "GatewayRuntime", "RuntimeObserver"]
