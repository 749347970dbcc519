"""The handlers of the read-only operations."""

import copy
from collections import Counter

from lipgate_gateway.api.models import (
    MAX_QUERY_ROWS,
    ApiRequest,
    AuditLogRequest,
    DeviceDetails,
    DeviceList,
    DeviceListRequest,
    DeviceRequest,
    DeviceRow,
    DisplayedState,
    GatewayStatus,
    ReadingsRequest,
    StoredReading,
)
from lipgate_gateway.runtime import GatewayRuntime
from lipgate_gateway.runtime.evidence import list_accusers
from lipgate_gateway.storage.audit_log import AuditRecord

MAX_VERDICTS_IN_DETAILS = 20

_ALWAYS_REPORTED_COUNTERS = ("readings", "speech_played", "speech_refused", "speech_cut", "forgery", "intruder")


async def get_status(runtime: GatewayRuntime, _request: ApiRequest) -> GatewayStatus:
    names = runtime.devices.list_names()
    counts = {
        **dict.fromkeys(_ALWAYS_REPORTED_COUNTERS, 0),
        **runtime.counters,
        "refused_packets": runtime.engine.refused_packet_count,
        "over_allowance": runtime.engine.dropped_message_count,
        "readings_stored": runtime.store_writer.stored_reading_count,
        "not_stored": runtime.store_writer.dropped_row_count,
    }
    return GatewayStatus(
        running=runtime.is_running,
        problems=runtime.list_problems(),
        prefix=runtime.settings.prefix,
        brokers=runtime.credentials.broker_urls,
        uptime=runtime.clock() - runtime.started_at,
        round_seconds=runtime.base_station.round_seconds,
        devices=len(names),
        online=sum(map(runtime.devices.is_online, names)),
        states=dict(Counter(get_display_state(runtime, name) for name in names)),
        stored_bytes=runtime.store_writer.used_bytes,
        counts=counts,
    )


async def list_devices(runtime: GatewayRuntime, request: DeviceListRequest) -> DeviceList:
    rows = (build_device_row(runtime, name) for name in sorted(runtime.devices.list_names()))
    matching_rows = [row for row in rows if request.state in (None, row.state) and request.kind in (None, row.kind)]
    return DeviceList(matching_rows, list_accusations(runtime))


async def get_device_details(runtime: GatewayRuntime, request: DeviceRequest) -> DeviceDetails:
    name = runtime.devices.require_known(request.name)
    details = runtime.devices.get_trust_source(name).get_details(name)
    if details.last_seen:
        details = copy.replace(details, last_seen=runtime.to_wall_time(details.last_seen))
    if evidence := runtime.evidence.records.get(name):
        accusers = list_accusers(evidence)
        witnesses = (copy.replace(view, accuses=view.accuses or view.name in accusers) for view in details.witnesses)
        details = copy.replace(details, witnesses=tuple(witnesses))
    row = build_device_row(runtime, name)
    verdicts = await runtime.store_writer.query_audit_log(["verdict"], name, MAX_VERDICTS_IN_DETAILS)
    if history_start_id := await _find_history_start_id(runtime, name):
        verdicts = [verdict for verdict in verdicts if verdict.id > history_start_id]
    return DeviceDetails(row, details, verdicts, evidence)


async def list_readings(runtime: GatewayRuntime, request: ReadingsRequest) -> list[StoredReading]:
    name = request.name
    if not (request.include_removed and await _find_history_start_id(runtime, name)):
        runtime.devices.require_known(name)
    samples = await runtime.store_writer.query_readings(
        name, request.limit, request.max_timestamp, request.include_removed
    )
    return [StoredReading(*sample) for sample in samples]


async def list_audit_records(runtime: GatewayRuntime, request: AuditLogRequest) -> list[AuditRecord]:
    return await runtime.store_writer.query_audit_log(
        request.kinds, request.subject, request.limit, request.before_id, request.device
    )


async def _find_history_start_id(runtime: GatewayRuntime, name: str) -> int | None:
    """Return the ID of the action before which the records of `name` belong to a removed device, or else None.

    That is the next enrolment, since a device can still send while its removal is being stored. A third-party device
    is never enrolled, so for it this is the removal.
    """
    later_action = None
    for action in await runtime.store_writer.query_audit_log(["action"], name, MAX_QUERY_ROWS):
        if action.event == "remove":
            return later_action.id if later_action and later_action.event == "enrol" else action.id
        later_action = action
    return None


def list_accusations(runtime: GatewayRuntime) -> list[tuple[str, str]]:
    """Return, sorted, each `(witness, node)` that is reported now or is the evidence for a current verdict."""
    stored_pairs = {
        (witness_name, name)
        for name, verdict in runtime.evidence.records.items()
        for witness_name in list_accusers(verdict)
        if name in runtime.registry and witness_name in runtime.registry
    }
    return sorted(stored_pairs.union(runtime.base_station.list_flagged_links()))


def get_display_state(runtime: GatewayRuntime, name: str) -> DisplayedState:
    """Return the trust state, except that a trusted sender with too few witnesses is `unwitnessed`."""
    state = runtime.devices.get_trust_source(name).get_state(name)
    device = runtime.registry.get(name)
    if state == "trusted" and device and device.kind != "appliance" and not runtime.base_station.is_witnessed(name):
        return "unwitnessed"
    return state


def build_device_row(runtime: GatewayRuntime, name: str) -> DeviceRow:
    devices = runtime.devices
    last_reading_at, _, values = devices.latest_samples.get(name) or (None, "", {})
    state = get_display_state(runtime, name)
    is_online = devices.is_online(name)
    reasons = devices.get_trust_source(name).get_reasons(name)
    device = runtime.registry.get(name)
    if device is None:
        third_party_device = runtime.third_party.devices[name]
        return DeviceRow(
            name=name,
            kind="stock",
            state=state,
            online=is_online,
            reasons=reasons,
            denial_reason="third-party devices never speak",
            last_reading=last_reading_at,
            readings=third_party_device.readings,
            label=third_party_device.label,
        )
    health_at, health = devices.latest_health.get(name) or (None, None)
    return DeviceRow(
        name=name,
        kind=device.kind,
        state=state,
        online=is_online,
        reasons=reasons,
        denial_reason=None if device.kind == "appliance" else runtime.engine.get_denial_reason(name),
        last_reading=last_reading_at,
        readings=values,
        room=device.room,
        floor=device.floor,
        position=device.position,
        groups=device.groups,
        grants=device.grants,
        unwitnessed=device.unwitnessed,
        health=health,
        health_at=health_at,
    )
