import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_link.keys import KEY_BYTES
from lipgate_link.protocol.errors import ReplayError
from lipgate_link.protocol.header import PacketKind
from lipgate_link.protocol.session import NONCE_PAIR_BYTES, REPLAY_WINDOW_PACKETS, SessionCipher

MAX_COUNTER = 200


@given(st.lists(st.integers(0, MAX_COUNTER)))
def test_replay_window_accepts_each_recent_packet_exactly_once(arrival_order):
    device = SessionCipher(bytes(KEY_BYTES), "door", bytes(NONCE_PAIR_BYTES), is_gateway=False)
    gateway = SessionCipher(bytes(KEY_BYTES), "door", bytes(NONCE_PAIR_BYTES), is_gateway=True)
    packets = [device.encrypt_packet(PacketKind.PING, bytes([counter])) for counter in range(MAX_COUNTER + 1)]
    accepted = set()
    for counter in arrival_order:
        if counter in accepted or counter <= max(accepted, default=0) - REPLAY_WINDOW_PACKETS:
            with pytest.raises(ReplayError):
                gateway.decrypt_packet(packets[counter])
        else:
            assert gateway.decrypt_packet(packets[counter]) == bytes([counter])
            accepted.add(counter)
