"""The outbox under MicroPython. The protocol around it is tested in `integration/security/test_reading_delivery.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

import lipgate_link.outbox
from lipgate_link.keys import KEY_BYTES
from lipgate_link.protocol.codec import encode_message
from lipgate_link.protocol.messages import Ping, Receipt
from lipgate_link.protocol.session import NONCE_PAIR_BYTES, SessionCipher
from tests.support.programs import require_program

SCRIPT = """
import sys
sys.path.append(sys.argv[1])
from outbox import Outbox, QueuedReading, ReadingStore

FIRST_ID = 1 << 47
store = ReadingStore()
for index in range(34):
    store.add_reading(QueuedReading(FIRST_ID + index, index, 0.0, {}))
outbox = Outbox(store)
print(len(outbox.take_burst()), [first_id - FIRST_ID for first_id in outbox.build_query()])
outbox.apply_receipt([(FIRST_ID + 2, 0x7FFFFFFF, 0xFFFF)])
print(len(store), [reading.sequence_number for reading in outbox.take_burst()])
"""


@pytest.mark.parametrize("interpreter", ["cpython", "micropython"])
def test_stored_readings_are_deleted_and_a_missing_one_precedes_the_backlog(interpreter):
    program = sys.executable if interpreter == "cpython" else require_program(interpreter)
    command = [program, "-c", SCRIPT, Path(lipgate_link.outbox.__file__).parent]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "32 [2]\n18 [33, 1, 0]\n"


def test_largest_ping_and_receipt_have_the_documented_size():
    cipher = SessionCipher(bytes(KEY_BYTES), "n" * 32, bytes(NONCE_PAIR_BYTES), is_gateway=False)
    large = 1 << 48
    messages = [Ping(large, False, large, (large,) * 4, True), Receipt(large, ((large, 1 << 31, 1 << 31),) * 4)]
    assert max(len(cipher.encrypt_packet(message.kind, encode_message(message))) for message in messages) == 142
