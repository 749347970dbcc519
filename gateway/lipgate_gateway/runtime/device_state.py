"""The current state of every device, enrolled or third-party, and its stored form."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import field

from lipgate_errors import InputError
from lipgate_gateway.comdet import DISTRUSTED_STATES, TrustSource
from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.integrations.third_party.monitor import ThirdPartyMonitor
from lipgate_gateway.storage.reading_history import ReadingSample
from lipgate_gateway.storage.revocation_list import Quarantine

THIRD_PARTY_SEPARATOR = ":"  # between a source's name and its device's ID; not allowed in an enrolled name


class _BaselineEnvelope(msgspec.Struct):
    """The value of the column `baselines.saved`."""

    snapshot: dict[str, Any] = field(name="judged")
    was_online: bool = field(name="online", default=False)
    latest_sample: ReadingSample | None = field(name="latest", default=None)


class DeviceStateCache:
    def __init__(self, engine: GatewayEngine, third_party: ThirdPartyMonitor, clock: Callable[[], float]) -> None:
        self.latest_samples: dict[str, ReadingSample] = {}
        self.latest_reading_ids: dict[str, int] = {}
        self.latest_health: dict[str, tuple[float, dict[str, Any]]] = {}  # timestamp and metrics
        self.awaited_names: set[str] = set()  # online before the restart, and not seen since
        self.reported_offline_names: set[str] = set()
        self._engine = engine
        self._registry = engine.registry
        self._third_party = third_party
        self._clock = clock

    def list_names(self) -> list[str]:
        return [*(device.name for device in self._registry), *self._third_party.devices]

    def list_learning_names(self) -> list[str]:
        get_state = self._engine.base_station.get_state
        return [device.name for device in self._registry if get_state(device.name) == "learning"]

    def list_distrusted_names(self) -> list[str]:
        return [name for name in self.list_names() if self.get_trust_source(name).get_state(name) in DISTRUSTED_STATES]

    def require_known(self, name: str) -> str:
        """Return `name`, or raise `InputError` unless it is an enrolled or a third-party device."""
        return name if name in self._third_party else self._registry[name].name

    def get_trust_source(self, name: str) -> TrustSource:
        return self._third_party if name in self._third_party else self._engine.base_station

    def is_online(self, name: str) -> bool:
        if (device := self._registry.get(name)) and device.kind != "node":
            return self._engine.is_connected(name, self._clock())
        return self.get_trust_source(name).is_online(name)

    def is_voice(self, name: str) -> bool:
        device = self._registry.get(name)
        return device is not None and device.kind == "voice"

    def forget_device(self, name: str) -> None:
        self.latest_samples.pop(name, None)
        self.latest_reading_ids.pop(name, None)
        self.latest_health.pop(name, None)
        self.awaited_names.discard(name)
        self.reported_offline_names.discard(name)

    def encode_baseline(self, name: str) -> bytes:
        # A voice service connects only to speak, so its absence after a restart is not an outage.
        was_online = name in self.awaited_names or (self.is_online(name) and not self.is_voice(name))
        snapshot = self.get_trust_source(name).create_snapshot(name)
        return msgspec.json.encode(_BaselineEnvelope(snapshot, was_online, self.latest_samples.get(name)))

    def restore_devices(self, baselines: dict[str, bytes], quarantines: dict[str, Quarantine]) -> None:
        """Load stored state, skipping devices that are no longer enrolled. Raise `InputError` if it is damaged."""
        now = self._clock()
        decode_envelope = msgspec.json.Decoder(_BaselineEnvelope).decode
        for name, baseline in baselines.items():
            if (trust_source := self._find_restore_target(name)) is None:
                continue
            try:
                envelope = decode_envelope(baseline)
                trust_source.restore_snapshot(name, envelope.snapshot, now)
            except msgspec.DecodeError as error:
                raise InputError(
                    f"the stored baseline of {name} is damaged ({error}); use `lipgate gateway restore`"
                ) from None
            if envelope.was_online and name in self._registry:
                self.awaited_names.add(name)
            if envelope.latest_sample:
                self.latest_samples[name] = envelope.latest_sample
        for name, (_, reason) in quarantines.items():
            if (trust_source := self._find_restore_target(name)) is not None:
                trust_source.quarantine_node(name, now, reason)

    def _find_restore_target(self, name: str) -> TrustSource | None:
        if THIRD_PARTY_SEPARATOR in name:
            return self._third_party
        return self._engine.base_station if name in self._registry else None
