"""Prometheus metrics. To bound cardinality, a device has its own series only while it is distrusted or offline."""

from typing import get_args

from lipgate_gateway.api.models import DisplayedState, GatewayStatus
from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.runtime import GatewayRuntime

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

type _Samples = list[tuple[dict[str, str], float]]  # labels and value


def render_metrics(runtime: GatewayRuntime, status: GatewayStatus) -> str:
    devices = runtime.devices
    states = {name: devices.get_trust_source(name).get_state(name) for name in devices.list_names()}
    voice_names = {device.name for device in runtime.registry if device.kind == "voice"}  # These connect on demand.
    state_counts: _Samples = [({"state": state}, status.states.get(state, 0)) for state in get_args(DisplayedState)]
    distrusted: _Samples = [
        ({"name": name, "state": state}, 1) for name, state in states.items() if state in DISTRUSTED_STATES
    ]
    offline: _Samples = [
        ({"name": name}, 1) for name in states if name not in voice_names and not devices.is_online(name)
    ]
    event_counts: _Samples = [({"what": event}, count) for event, count in sorted(status.counts.items())]
    families = [
        _format_family("healthy", "Whether storage and every connection work.", [({}, int(not status.problems))]),
        _format_family("uptime_seconds", "Time since the gateway started.", [({}, status.uptime)]),
        _format_family("stored_bytes", "Size of the database.", [({}, status.stored_bytes)]),
        _format_family("devices", "Devices in each state of trust.", state_counts),
        _format_family("devices_online", "Devices that are online.", [({}, status.online)]),
        _format_family("device_distrusted", "A device that is suspect or quarantined.", distrusted),
        _format_family("device_offline", "A node or appliance that is offline.", offline),
        _format_family(
            "events_total", "Messages, readings, speech and alarms since the start.", event_counts, "counter"
        ),
    ]
    return "".join(families)


def _format_family(name: str, help_text: str, samples: _Samples, metric_type: str = "gauge") -> str:
    lines = [f"# HELP lipgate_{name} {help_text}", f"# TYPE lipgate_{name} {metric_type}"]
    for labels, value in samples:
        label_text = ",".join(f'{key}="{text.translate(_LABEL_ESCAPES)}"' for key, text in labels.items())
        lines.append(f"lipgate_{name}{{{label_text}}} {value}" if labels else f"lipgate_{name} {value}")
    return "\n".join(lines) + "\n"
