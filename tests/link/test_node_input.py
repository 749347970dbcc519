from contextlib import suppress

from lipgate_errors import InputError
from lipgate_link.keys import KEY_BYTES, Bundle
from lipgate_link.node import Node
from lipgate_link.node_input import handle_input_line
from lipgate_link.protocol.header import PacketKind
from lipgate_link.protocol.session import NONCE_PAIR_BYTES, SessionCipher
from tests.support.mutation import generate_mutations

KEY = bytes(KEY_BYTES)


def test_mutated_line_is_accepted_or_raises_input_error():
    node = Node(Bundle("door", "node", KEY), 0)
    cipher = SessionCipher(KEY, "other", bytes(NONCE_PAIR_BYTES), is_gateway=False)
    packet_hex = cipher.encrypt_packet(PacketKind.READING, b"").hex().encode()
    for line in generate_mutations([b'{"t": 21.5, "open": true}', b'{"packet": "%b", "rssi": -70}' % packet_hex]):
        with suppress(InputError):
            handle_input_line(node, line, 1)
    assert node.sequence_number
    assert "other" in node.watcher.neighbours
