"""The handlers of the operations that change state. Each is stored before it takes effect, except a quarantine.

`actor` names the caller in the audit log. Advice about the command line goes in an exception's notes, not its message.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

from msgspec.structs import replace

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.api.models import (
    ApiRequest,
    CommandResult,
    DeviceRequest,
    DeviceSpec,
    EnrolRequest,
    GrantRequest,
    KeyFilesRequest,
    MoveRequest,
    QuarantineRequest,
    RevokeRequest,
)
from lipgate_gateway.api.queries import get_display_state
from lipgate_gateway.core.registry import ALL_APPLIANCES, DeviceRecord, DeviceRegistry
from lipgate_gateway.integrations.alarm_store import REMOVED_NODES_SECTION
from lipgate_gateway.runtime import DISTRUSTED_STATES, GatewayRuntime
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import WriteBatch
from lipgate_link.keys import generate_key

ENROLMENTS_PER_LOOP_ITERATION = 200  # so that a large enrolment does not delay speech
OBSERVER_READY_TIMEOUT_S = 10


async def enrol_devices(runtime: GatewayRuntime, request: EnrolRequest, actor: str) -> CommandResult:
    changed_devices = _validate_enrolment(runtime.registry, request)
    summaries = []
    records = []
    notes = []
    for device in changed_devices:
        previous = runtime.registry.get(device.name)
        summary = f"{'changed' if previous else 'enrolled'} {device.kind} {device.name}"
        summaries.append(summary)
        records.append(_build_action_record("enrol", device.name, summary, actor, _describe_device(device)))
        if previous and (lost_targets := [target for target in previous.grants if target not in device.grants]):
            notes.append(f"{device.name} has lost its grant for {', '.join(lost_targets)}")
    key_paths = await store_devices(runtime, changed_devices, records)
    if len(summaries) == 1:
        [summary] = summaries
    elif request.update:
        summary = f"enrolled {len(key_paths)} devices, and changed {len(changed_devices) - len(key_paths)}"
    else:
        summary = f"enrolled {len(key_paths)} devices"
    return CommandResult(summary, key_paths, notes + _list_grant_warnings(runtime.registry, changed_devices))


async def remove_device(runtime: GatewayRuntime, request: DeviceRequest, actor: str) -> CommandResult:
    name = runtime.devices.require_known(request.name)
    device = runtime.registry.get(name)
    summary = f"removed {name}"
    batch = WriteBatch(
        removed_names=[name],
        retired_devices=[device] if device else [],
        quarantines={name: None},
        baselines={name: None},
        audit_records=[_build_action_record("remove", name, summary, actor)],
    )
    if not runtime.is_running:  # so that a successor does not inherit its alarms; a running gateway ends them at once
        batch.service_state[REMOVED_NODES_SECTION, name] = b""
    await runtime.persistence.commit_batch(batch)
    if device:
        runtime.apply_output(runtime.engine.remove_device(name))
        runtime.directory.get_key_path(name).unlink(missing_ok=True)
    else:
        runtime.third_party.remove_node(name)
    runtime.forget_device(name)
    runtime.store_writer.queue_removal_marker(name, batch.audit_records[0].timestamp)
    await runtime.store_writer.flush_routine()
    await _write_credential_files(runtime, [])
    return CommandResult(summary)


async def rotate_key(runtime: GatewayRuntime, request: DeviceRequest, actor: str) -> CommandResult:
    device = replace(runtime.registry[request.name], key=generate_key())
    summary = f"gave {device.name} a new key"
    key_paths = await store_devices(runtime, [device], [_build_action_record("rotate", device.name, summary, actor)])
    notes = ["its phrases were encrypted with the old key, so install them again"] if device.kind == "appliance" else []
    return CommandResult(summary, key_paths, notes)


async def grant_speech(runtime: GatewayRuntime, request: GrantRequest, actor: str) -> CommandResult:
    device = runtime.registry[request.name]
    device = replace(device, grants=device.grants | {request.target: request.priority})
    summary = f"granted {device.name} speech on {request.target}, up to priority {request.priority}"
    detail = {"to": request.target, "priority": request.priority}
    await store_devices(runtime, [device], [_build_action_record("grant", device.name, summary, actor, detail)])
    return CommandResult(summary, notes=_list_grant_warnings(runtime.registry, [device]))


async def revoke_grant(runtime: GatewayRuntime, request: RevokeRequest, actor: str) -> CommandResult:
    device = runtime.registry[request.name]
    if request.target not in device.grants:
        granted_targets = ", ".join(device.grants) or "none"
        raise InputError(f"{device.name} has no grant for {request.target!r}; it has: {granted_targets}")
    grants = {target: priority for target, priority in device.grants.items() if target != request.target}
    summary = f"revoked the grant of {device.name} for {request.target}"
    record = _build_action_record("revoke", device.name, summary, actor, {"to": request.target})
    await store_devices(runtime, [replace(device, grants=grants)], [record])
    return CommandResult(summary, notes=[f"it may still speak on {', '.join(grants)}"] if grants else [])


def apply_quarantine(runtime: GatewayRuntime, request: QuarantineRequest) -> None:
    """Quarantine a device in memory and cut its speech, without waiting for the disk. Idempotent."""
    name = runtime.devices.require_known(request.name)
    reason = f"by an operator: {request.reason}" if request.reason else "by an operator"
    if name in runtime.third_party:
        runtime.handle_events(runtime.third_party.quarantine_node(name, runtime.clock(), reason))
    else:  # a suspect's reasons would be replaced
        reason = "; ".join([reason, *runtime.base_station.get_reasons(name)])
        runtime.apply_output(runtime.engine.quarantine_device(name, runtime.clock(), reason))


async def quarantine_device(runtime: GatewayRuntime, request: QuarantineRequest, actor: str) -> CommandResult:
    apply_quarantine(runtime, request)
    summary = f"quarantined {request.name}" + (f": {request.reason}" if request.reason else "")
    record = _build_action_record("quarantine", request.name, summary, actor, {"reason": request.reason})
    try:
        await runtime.persistence.commit_batch(WriteBatch(audit_records=[record]))
    except OSError as error:
        raise ResourceError(f"{request.name} is quarantined for now, but a restart would end that: {error}") from None
    return CommandResult(summary)


async def release_device(runtime: GatewayRuntime, request: DeviceRequest, actor: str) -> CommandResult:
    name = runtime.devices.require_known(request.name)
    state = runtime.devices.get_trust_source(name).get_state(name)
    if state not in DISTRUSTED_STATES:
        raise InputError(f"{name} is {state}; only a suspect or quarantined device can be released")
    record = _build_action_record("release", name, f"released {name}", actor)
    await runtime.persistence.commit_batch(WriteBatch(baselines={name: None}, audit_records=[record]))
    if name in runtime.third_party:
        runtime.handle_events(runtime.third_party.release_node(name, runtime.clock()))
    else:
        runtime.apply_output(runtime.engine.release_device(name, runtime.clock()))
    await runtime.persistence.commit_batch()  # the verdict that the release produced
    return CommandResult(f"released {name}; it is {get_display_state(runtime, name)}")


async def mark_device_moved(runtime: GatewayRuntime, request: MoveRequest, actor: str) -> CommandResult:
    name = runtime.devices.require_known(request.name)
    detail = _omit_none({"room": request.room, "floor": request.floor, "place": request.position})
    # A third-party device has no record, so giving it a location fails in the registry lookup.
    device = _update_location(runtime.registry[name], request) if detail or name in runtime.registry else None
    is_suspect = runtime.devices.get_trust_source(name).get_state(name) == "suspect"
    summary = f"moved {name}, which cleared its suspicion" if is_suspect else f"moved {name}"
    record = _build_action_record("moved", name, summary, actor, detail)
    batch = WriteBatch(devices=[device] if device else [], baselines={name: None}, audit_records=[record])
    await runtime.persistence.commit_batch(batch)
    if device:
        runtime.apply_output(runtime.engine.enrol_device(device))
        runtime.apply_output(runtime.engine.mark_moved(name, runtime.clock()))
    else:
        runtime.handle_events(runtime.third_party.relocate_node(name, runtime.clock()))
    runtime.notify_device_change(name)
    return CommandResult(f"{summary}; it is {get_display_state(runtime, name)}")


async def rewrite_key_files(runtime: GatewayRuntime, request: KeyFilesRequest, actor: str) -> CommandResult:
    devices = [runtime.registry[name] for name in request.names] or list(runtime.registry)
    summary = f"wrote {len(devices)} key files"
    record = _build_action_record("bundles", "", summary, actor, {"names": request.names})
    await runtime.persistence.commit_batch(WriteBatch(audit_records=[record]))
    return CommandResult(summary, await _write_credential_files(runtime, devices))


async def save_state(runtime: GatewayRuntime, _request: ApiRequest, actor: str) -> CommandResult:
    await runtime.persistence.commit_batch(WriteBatch(audit_records=[_build_action_record("save", "", "saved", actor)]))
    await runtime.persistence.save_all()
    return CommandResult("saved")


async def store_devices(
    runtime: GatewayRuntime, devices: Sequence[DeviceRecord], audit_records: Sequence[AuditRecord] = ()
) -> list[str]:
    """Store and apply new or changed devices. Return the paths of the key files written for new keys."""
    batch = WriteBatch(devices=list(devices), audit_records=list(audit_records))
    devices_with_new_keys = []
    for device in devices:
        runtime.registry.validate_device(device)
        previous = runtime.registry.get(device.name)
        if previous is None:  # it must inherit nothing from an earlier device of the same name
            batch.quarantines[device.name] = None
            batch.baselines[device.name] = None
            devices_with_new_keys.append(device)
        elif previous.key != device.key:
            batch.retired_devices.append(previous)
            devices_with_new_keys.append(device)
    if new_key_names := [device.name for device in devices_with_new_keys]:
        await asyncio.to_thread(runtime.credentials.mark_key_files_pending, new_key_names)
    await runtime.persistence.commit_batch(batch)
    for index, chunk in enumerate(batched(devices, ENROLMENTS_PER_LOOP_ITERATION, strict=False)):
        if index:  # never before the first chunk: observers expect the registry to be current at the next iteration
            await asyncio.sleep(0)
        for device in chunk:
            runtime.apply_output(runtime.engine.enrol_device(device))
            runtime.notify_device_change(device.name)
    with suppress(TimeoutError):
        async with asyncio.timeout(OBSERVER_READY_TIMEOUT_S):
            await asyncio.gather(*(observer.wait_until_ready() for observer in runtime.observers))
    return await _write_credential_files(runtime, devices_with_new_keys) if devices_with_new_keys else []


def _validate_enrolment(registry: DeviceRegistry, request: EnrolRequest) -> list[DeviceRecord]:
    """Apply `request` to a copy of `registry`, and return the records that are new or changed."""
    trial_registry = DeviceRegistry(registry)
    seen_names = set()
    # Key files may be copied to a case-insensitive file system. Such pairs that are already enrolled stay valid.
    spellings = {device.name.lower(): device.name for device in registry}
    changed_devices = []
    for spec in request.devices:
        previous = registry.get(spec.name)
        try:
            if spec.name in seen_names:
                raise InputError(f"{spec.name} is named twice")
            if not previous and (other_name := spellings.setdefault(spec.name.lower(), spec.name)) != spec.name:
                raise InputError(f"{spec.name} differs from {other_name} only in letter case; choose another name")
            if previous and not request.update:
                conflict = InputError(f"{spec.name} is already enrolled")
                conflict.add_note("--update changes it, and `rotate` gives it a new key")
                raise conflict
            device = _build_device_record(spec, previous)
            trial_registry.put_device(device)
        except InputError as error:
            if spec.origin:
                error.args = (f"{spec.origin}: {error}",)
            raise
        seen_names.add(spec.name)
        if device != previous:
            changed_devices.append(device)
    return changed_devices


def _build_device_record(spec: DeviceSpec, previous: DeviceRecord | None) -> DeviceRecord:
    if previous and spec.kind not in (None, previous.kind):
        raise InputError(f"{previous.name} is enrolled as kind {previous.kind}; remove it first")
    device = previous or DeviceRecord(spec.name, spec.kind or "node", generate_key(), unwitnessed=spec.kind == "voice")
    permissions = _omit_none({"groups": spec.groups, "grants": spec.grants, "unwitnessed": spec.unwitnessed})
    return replace(_update_location(device, spec), **permissions)


def _update_location(device: DeviceRecord, request: DeviceSpec | MoveRequest) -> DeviceRecord:
    return replace(device, **_omit_none({"room": request.room, "floor": request.floor, "position": request.position}))


def _omit_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _describe_device(device: DeviceRecord) -> dict[str, Any]:
    """Return the audit detail of an enrolment: the fields that are set, and never the key."""
    fields = {
        "kind": device.kind,
        "grants": device.grants,
        "groups": device.groups,
        "unwitnessed": device.unwitnessed,
        "room": device.room,
        "floor": device.floor,
        "place": device.position,
    }
    return {name: value for name, value in fields.items() if value}


def _build_action_record(
    event: str, subject: str, summary: str, actor: str, detail: dict[str, Any] | None = None
) -> AuditRecord:
    return AuditRecord(time.time(), "action", subject, event, f"{summary} (by {actor})", {"by": actor} | (detail or {}))


def _list_grant_warnings(registry: DeviceRegistry, devices: Sequence[DeviceRecord]) -> list[str]:
    targets = {target for device in devices for target in device.grants} - {ALL_APPLIANCES}
    unknown_targets = [target for target in sorted(targets) if not registry.find_appliances(target)]
    ungranted_names = [device.name for device in devices if device.kind == "voice" and not device.grants]
    return [
        *(f"no appliance or group is named {target} yet" for target in unknown_targets),
        *(f"{name} may speak nowhere until you grant it an appliance" for name in ungranted_names),
    ]


async def _write_credential_files(runtime: GatewayRuntime, devices: Sequence[DeviceRecord]) -> list[str]:
    """Write the key files of `devices` and Mosquitto's files. Return the absolute paths of the former."""
    try:
        await asyncio.to_thread(runtime.credentials.write_credential_files, devices)
    except OSError as error:
        failure = ResourceError(f"the change is stored, but its key files could not be written ({error})")
        failure.add_note("fix that, then run `lipgate gateway bundles`")
        raise failure from None
    return [str(runtime.directory.get_key_path(device.name).absolute()) for device in devices]
