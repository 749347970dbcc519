"""The evidence behind each current suspicion and quarantine.

ComDet stores baselines but no measurements, so after a restart the audit log is the only record of who accused a node.
"""

from collections.abc import Iterable
from typing import override

from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.runtime.interfaces import RuntimeObserver
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import GatewayDatabase

MAX_REPLAYED_RECORDS = 1000  # of one device


class EvidenceIndex(RuntimeObserver):
    """`records` has, for each distrusted device, its newest verdict with accusers, or else the one that began it."""

    def __init__(self, database: GatewayDatabase, distrusted_names: Iterable[str]) -> None:
        self.records: dict[str, AuditRecord] = {}
        for name in distrusted_names:
            for record in reversed(database.query_audit_log(["verdict", "action"], name, MAX_REPLAYED_RECORDS)):
                self.on_audit_record(record)

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        if record.kind == "verdict" and record.event in DISTRUSTED_STATES:
            if list_accusers(record) or record.subject not in self.records:
                self.records[record.subject] = record
        elif record.kind == "verdict" or (record.kind, record.event) == ("action", "remove"):
            self.records.pop(record.subject, None)


def list_accusers(verdict: AuditRecord) -> list[str]:
    """Return the names of the witnesses that accused the node at the time of `verdict`."""
    return [witness["name"] for witness in verdict.detail.get("witnesses", ()) if witness["accuses"]]
