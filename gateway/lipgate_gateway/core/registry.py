"""Enrolled devices, their appliance groups and their speech grants."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import field

from lipgate_errors import InputError
from lipgate_link.keys import DEVICE_KINDS, KEY_BYTES, DeviceKind, validate_name
from lipgate_link.protocol.messages import PRIORITIES, get_priority_level

ALL_APPLIANCES = "*"
GATEWAY_NAME = "gateway"  # reserved: the source of the gateway's own speech


class DeviceRecord(msgspec.Struct, frozen=True):
    """An enrolled device, as stored in `devices.record`.

    `grants` maps an appliance, a group or `*` to the highest priority at which the device may speak there.
    An `unwitnessed` device may speak with fewer than three witnesses, as a wired voice service must.
    """

    name: str = field(name="name")
    kind: DeviceKind = field(name="kind")
    key: bytes = field(name="key")
    grants: dict[str, str] = field(name="grants", default_factory=dict)
    groups: tuple[str, ...] = field(name="groups", default=())  # appliances only
    unwitnessed: bool = field(name="unwitnessed", default=False)
    room: str = field(name="room", default="")
    floor: str = field(name="floor", default="")
    position: tuple[float, float, float] | None = field(name="place", default=None)  # x, y and height in metres

    def __repr__(self) -> str:
        """Omit the key, so that it cannot reach a log."""
        return f"DeviceRecord({self.name!r}, {self.kind!r})"

    def get_max_priority(self, appliance: DeviceRecord) -> int | None:
        """Return the highest priority level granted on `appliance`, or None without a grant."""
        targets = (ALL_APPLIANCES, appliance.name, *appliance.groups)
        return max((PRIORITIES.index(self.grants[name]) for name in targets if name in self.grants), default=None)


class DeviceRegistry:
    """Device records by name. Indexing with an unknown name raises `InputError`."""

    def __init__(self, devices: Iterable[DeviceRecord] = ()) -> None:
        self._devices: dict[str, DeviceRecord] = {}
        self._names_by_key: dict[bytes, str] = {}
        self._group_members: dict[str, dict[str, DeviceRecord]] = {}
        for device in devices:
            self.put_device(device)

    def __iter__(self) -> Iterator[DeviceRecord]:
        return iter(self._devices.values())

    def __len__(self) -> int:
        return len(self._devices)

    def __contains__(self, name: object) -> bool:
        return name in self._devices

    def __getitem__(self, name: str) -> DeviceRecord:
        if name not in self._devices:
            error = InputError(f"no device named {name[:80]!r} is enrolled")
            error.add_note("`lipgate gateway nodes` lists them")
            raise error
        return self._devices[name]

    def get(self, name: str) -> DeviceRecord | None:
        return self._devices.get(name)

    def find_appliances(self, target: str) -> list[DeviceRecord]:
        """Return the appliance named `target`, or the members of the group named `target`."""
        if device := self._devices.get(target):
            return [device] if device.kind == "appliance" else []
        return list(self._group_members.get(target, {}).values())

    def validate_device(self, device: DeviceRecord) -> None:
        """Raise `InputError` if `put_device` would reject `device`. Call this before storing a change."""
        name = validate_name(device.name)
        if name == GATEWAY_NAME or name in self._group_members:
            raise InputError(f"{name} is already the name of a group or of the gateway; choose another")
        if device.kind not in DEVICE_KINDS:
            raise InputError(f"kind {device.kind!r} is not one of {', '.join(DEVICE_KINDS)}")
        if (enrolled_kind := self._devices.get(name, device).kind) != device.kind:
            raise InputError(f"{name} is enrolled as kind {enrolled_kind}; remove it first")
        if len(device.key) != KEY_BYTES or self._names_by_key.get(device.key, name) != name:
            raise InputError(f"{name} needs a unique key of {KEY_BYTES} bytes")
        if device.grants and device.kind == "appliance":
            raise InputError(f"{name} is an appliance; only nodes and voice services can be granted speech")
        if device.groups and device.kind != "appliance":
            raise InputError(f"{name} is a {device.kind}; only appliances belong to groups")
        for target, priority in device.grants.items():
            get_priority_level(priority)
            if target != ALL_APPLIANCES:
                validate_name(target, "the appliance or group")
        for group in device.groups:
            if validate_name(group, "group") in self._devices or group == name:
                raise InputError(f"group {group} has the name of a device; choose another")

    def put_device(self, device: DeviceRecord) -> None:
        """Add `device`, or replace the record that has its name."""
        self.validate_device(device)
        if device.name in self._devices:
            self.remove_device(device.name)
        self._devices[device.name] = device
        self._names_by_key[device.key] = device.name
        for group in device.groups:
            self._group_members.setdefault(group, {})[device.name] = device

    def remove_device(self, name: str) -> None:
        device = self[name]
        del self._devices[name]
        del self._names_by_key[device.key]
        for group in set(device.groups):
            del self._group_members[group][name]
            if not self._group_members[group]:
                del self._group_members[group]
