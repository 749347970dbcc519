from hypothesis import given
from hypothesis import strategies as st

from lipgate_gateway.core.receipts import MAX_RANGES_PER_NODE, ReceiptLedger
from lipgate_gateway.storage.receipt_journal import ReceiptJournal


@given(st.lists(st.lists(st.integers(1, 70), max_size=12), max_size=12), st.integers(0, 70))
def test_ledger_and_its_stored_form_behave_as_a_set(batches, first_id):
    ledger = ReceiptLedger(has_storage=True)
    journal = ReceiptJournal(ledger, {}, {"node"})
    rows = {}
    expected_ids = set()

    def build_expected_mask():
        return sum(1 << offset for offset in range(32) if first_id + offset in expected_ids)

    for batch in batches:
        stored_mask = build_expected_mask()
        for reading_id in batch:
            assert ledger.record_reading("node", reading_id) == (reading_id not in expected_ids)
            expected_ids.add(reading_id)
        write = journal.prepare_write()
        assert ledger.build_window("node", first_id) == (first_id, build_expected_mask(), stored_mask)
        rows |= {key: value for (_, key), value in write.changes.items()}
        journal.confirm_write(write)
        ledger = ReceiptLedger(has_storage=True)
        journal = ReceiptJournal(ledger, rows, {"node"})
        assert ledger.build_window("node", first_id) == (first_id, build_expected_mask(), build_expected_mask())
        assert ledger.build_window("other", first_id) == (first_id, 0, 0)


def test_scattered_ids_take_bounded_memory():
    ledger = ReceiptLedger()
    for reading_id in range(1, 2000, 2):
        ledger.record_reading("node", reading_id)
    assert len(ledger.export_ranges()["node"]) == MAX_RANGES_PER_NODE
    assert not ledger.record_reading("node", 1999)
