"""The table of API operations. The command line, the HTTP API and `Daemon.call` all use `execute_operation`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_type_hints

import msgspec
from msgspec import field

from lipgate_errors import InputError
from lipgate_gateway.api import commands, queries
from lipgate_gateway.api.models import ApiRequest
from lipgate_gateway.runtime import GatewayRuntime


@dataclass(frozen=True)
class Operation:
    """`name` is public: it is the HTTP route `/api/NAME`, the control socket's operation and the command's action.

    A GET handler takes `(runtime, request)`. A POST handler also takes `actor`, and runs under `command_lock`.
    """

    name: str
    method: Literal["GET", "POST"]
    summary: str
    handler: Callable[..., Awaitable[Any]]
    before_lock: Callable[[GatewayRuntime, Any], None] | None = None  # the part that cannot wait for another command

    @cached_property
    def request_type(self) -> type[ApiRequest]:
        """The annotation of the handler's second parameter."""
        request_type: type[ApiRequest] = list(get_type_hints(self.handler).values())[1]
        return request_type

    @cached_property
    def reply_type(self) -> Any:
        return get_type_hints(self.handler)["return"]


_OPERATION_TABLE = (
    Operation("status", "GET", "Get the gateway's health and totals.", queries.get_status),
    Operation("nodes", "GET", "List every device with its state, and which witnesses flag it.", queries.list_devices),
    Operation(
        "node",
        "GET",
        "Get one device's witnesses, readings with their expected values, active detectors and verdicts.",
        queries.get_device_details,
    ),
    Operation("readings", "GET", "List a node's newest readings, oldest first.", queries.list_readings),
    Operation(
        "log",
        "GET",
        "List audit records, newest first. The audio log is the kinds `speech` and `forgery`.",
        queries.list_audit_records,
    ),
    Operation(
        "enrol", "POST", "Give each new device a key and write its key file: all, or none.", commands.enrol_devices
    ),
    Operation("remove", "POST", "Remove a device. Its key is never accepted again.", commands.remove_device),
    Operation(
        "rotate",
        "POST",
        "Replace a device's key and broker password. The old ones stop working at once; its state is kept.",
        commands.rotate_key,
    ),
    Operation(
        "grant",
        "POST",
        "Let a node or voice service speak on an appliance, a group or `*`, up to a priority.",
        commands.grant_speech,
    ),
    Operation("revoke", "POST", "Revoke a grant, and cut any speech that depends on it.", commands.revoke_grant),
    Operation(
        "quarantine",
        "POST",
        "Distrust a device until it is released, and cut its speech.",
        commands.quarantine_device,
        before_lock=commands.apply_quarantine,
    ),
    Operation("release", "POST", "End a quarantine or a suspicion. The node is learnt again.", commands.release_device),
    Operation(
        "moved",
        "POST",
        "Declare that a node was moved on purpose, and learn it again. A suspicion ends; a quarantine remains.",
        commands.mark_device_moved,
    ),
    Operation(
        "bundles",
        "POST",
        "Rewrite key files with the same keys, as after a change of the broker's address. No names means all.",
        commands.rewrite_key_files,
    ),
    Operation("save", "POST", "Write the queued readings and baselines, as before a backup.", commands.save_state),
)
OPERATIONS = {operation.name: operation for operation in _OPERATION_TABLE}


class _ControlRequest(msgspec.Struct):
    operation: str = field(name="operation")
    arguments: dict[str, Any] = field(name="arguments")
    actor: str = field(name="by")


async def execute_operation(
    runtime: GatewayRuntime, name: str, arguments: Mapping[str, Any] | None = None, actor: str = "a program"
) -> Any:
    """Validate `arguments`, run the operation and return its reply. A command that returns has been stored.

    Numbers may be given as text, as in a query string. `actor` names the caller in the audit log.
    Raise `InputError` for an invalid request, and `ResourceError` if storage fails.
    """
    if name not in OPERATIONS:
        raise InputError(f"no operation is named {name[:80]!r}")
    operation = OPERATIONS[name]
    try:
        request = msgspec.convert(arguments or {}, operation.request_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{name}: {str(error).replace('$.', '')}") from None
    if operation.method == "GET":
        return await operation.handler(runtime, request)
    if operation.before_lock:
        operation.before_lock(runtime, request)

    async def run_command() -> Any:
        async with runtime.command_lock:
            return await operation.handler(runtime, request, actor)

    return await asyncio.shield(run_command())  # a cancelled caller must not leave it stored but not applied


async def handle_control_request(runtime: GatewayRuntime, request_line: bytes) -> bytes:
    """Execute one line of JSON from the control socket, and return `{"data": ...}` or `{"error": ...}` as a line.

    Only the command line uses this socket, so only its errors include their notes, which name commands and options.
    """
    try:
        request = msgspec.json.decode(request_line, type=_ControlRequest)
        reply = {"data": await execute_operation(runtime, request.operation, request.arguments, request.actor)}
    except (ValueError, OSError, RecursionError, msgspec.DecodeError) as error:
        reply = {"error": "; ".join([str(error), *getattr(error, "__notes__", ())])}
    return msgspec.json.encode(reply) + b"\n"
