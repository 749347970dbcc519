"""The stored form of the receipt ledger: a snapshot, and the IDs of each later write.

Appending dirties a page or two, whereas a row for each node would rewrite the whole table at every write.
"""

from collections.abc import Container
from typing import NamedTuple

import msgspec

from lipgate_gateway.core.receipts import RangesByNode, ReceiptLedger
from lipgate_gateway.storage.database import StateChanges

RECEIPTS_SECTION = "receipts"
SNAPSHOT_KEY = "snapshot"
MAX_JOURNALLED_IDS_PER_NODE = 4  # beyond this, a new snapshot replaces the journal


class JournalWrite(NamedTuple):
    changes: StateChanges
    queued_ids: list[tuple[str, int]]


class ReceiptJournal:
    """Restores `ledger` from `rows`, the contents of `RECEIPTS_SECTION`. Raises `msgspec.DecodeError`."""

    def __init__(self, ledger: ReceiptLedger, rows: dict[str, bytes], known_names: Container[str]) -> None:
        self.ledger = ledger
        self._entry_count = 0
        self._id_count = 0
        if snapshot := rows.get(SNAPSHOT_KEY):
            ledger.restore_ranges(msgspec.msgpack.decode(snapshot, type=RangesByNode), known_names)
        while entry := rows.get(str(self._entry_count)):
            stored_ids = msgspec.msgpack.decode(entry, type=list[tuple[str, int]])
            ledger.restore_ids(stored_ids, known_names)
            self._entry_count += 1
            self._id_count += len(stored_ids)

    def prepare_write(self) -> JournalWrite:
        """Return the changes to store in one transaction with all queued readings."""
        queued_ids = self.ledger.list_queued_ids()
        changes: StateChanges = {}
        if queued_ids and self._id_count + len(queued_ids) > MAX_JOURNALLED_IDS_PER_NODE * self.ledger.node_count:
            changes = {(RECEIPTS_SECTION, str(index)): None for index in range(self._entry_count)}
            changes[RECEIPTS_SECTION, SNAPSHOT_KEY] = msgspec.msgpack.encode(self.ledger.export_ranges())
        elif queued_ids:
            changes[RECEIPTS_SECTION, str(self._entry_count)] = msgspec.msgpack.encode(queued_ids)
        return JournalWrite(changes, queued_ids)

    def confirm_write(self, write: JournalWrite) -> None:
        if (RECEIPTS_SECTION, SNAPSHOT_KEY) in write.changes:
            self._entry_count = 0
            self._id_count = 0
        elif write.queued_ids:
            self._entry_count += 1
            self._id_count += len(write.queued_ids)
        self.ledger.mark_stored(write.queued_ids)
