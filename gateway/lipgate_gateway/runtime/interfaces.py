"""What the runtime calls: its transport and its observers."""

from typing import Protocol

from lipgate_gateway.core.events import AnnouncementEnded
from lipgate_gateway.core.sessions import OutboundPacket
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.reading_history import ReadingSample


class OutboundTransport(Protocol):
    def send_packets(self, packets: list[OutboundPacket]) -> None: ...

    def list_problems(self) -> list[str]:
        """Return an error message for each connection that is down."""


class RuntimeObserver:
    """Callbacks that run on the event loop. Each does nothing unless overridden."""

    def on_audit_record(self, record: AuditRecord) -> None:
        """Receive a new record. A loss of trust is reported only after the attempt to store it."""

    def on_reading(self, name: str, sample: ReadingSample) -> None:
        """Receive a device's newest reading."""

    def on_device_change(self, name: str) -> None:
        """Handle a change of a device's trust state, presence or enrolment, including its removal."""

    def on_announcement_end(self, event: AnnouncementEnded) -> None:
        """Receive the result of a rule's announcement."""

    def list_problems(self) -> list[str]:
        """Return the error messages to show in the status."""
        return []

    async def wait_until_ready(self) -> None:
        """Return once newly enrolled devices can be served."""
