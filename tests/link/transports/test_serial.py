import os
import pty
import select
import tty
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from lipgate_link.protocol.header import MAX_PACKET_BYTES
from lipgate_link.transports.serial import MAX_FRAME_BYTES, SLIP_END, SerialTransport, SlipDecoder, encode_frame
from tests.support.mutation import generate_mutations
from tests.support.waiting import wait_until

TIMEOUT_S = 60

control_heavy_bytes = st.lists(st.sampled_from([0xC0, 0xDB, 0xDC, 0xDD, 0, 65]), max_size=30).map(bytes)


@given(st.lists(st.tuples(control_heavy_bytes | st.binary(), control_heavy_bytes.filter(bool))), st.integers(1, 40))
def test_complete_frames_survive_noise_and_partial_frames_at_any_read_size(noise_packet_pairs, read_size):
    stream = b"".join(
        noise + encode_frame(packet + b"partial")[:-3] + encode_frame(packet) for noise, packet in noise_packet_pairs
    )
    decoder = SlipDecoder()
    received = []
    for offset in range(0, len(stream), read_size):
        received += decoder.feed_bytes(stream[offset : offset + read_size])
    assert received == [packet for _, packet in noise_packet_pairs]


def test_every_single_bit_error_is_detected():
    frame = encode_frame(b"\xc0a reading\xdb")
    for bit_index in range(8, 8 * len(frame) - 8):
        corrupted = (int.from_bytes(frame) ^ 1 << bit_index).to_bytes(len(frame))
        assert SlipDecoder().feed_bytes(corrupted + encode_frame(b"next")) == [b"next"]


def test_mutated_frames_yield_only_original_packets():
    packets = [b"\xc0one\xdb", b"two"]
    decoder = SlipDecoder()
    mutations = generate_mutations([encode_frame(packet) for packet in packets])
    assert {packet for data in mutations for packet in decoder.feed_bytes(data)} == set(packets)


def test_decoder_buffer_is_bounded():
    decoder = SlipDecoder()
    for _ in range(50):
        decoder.feed_bytes(bytes(10_000))
    assert len(decoder._partial_frame) <= MAX_FRAME_BYTES + 1
    largest_packet = SLIP_END * MAX_PACKET_BYTES
    assert decoder.feed_bytes(encode_frame(largest_packet)) == [largest_packet]


def test_port_is_opened_when_it_appears_and_reopened_after_replug(tmp_path):
    received = []
    port_path = tmp_path / "by-id"
    with closing(SerialTransport(str(port_path), received.append)) as transport:
        transport.start()
        wait_until(lambda: "by-id: No such file" in transport.error_message, "the missing port to be reported")
        assert not transport.send(b"dropped")
        for packet in b"first", b"second":
            controller_fd, terminal_fd = pty.openpty()
            tty.setraw(terminal_fd)
            port_path.symlink_to(os.ttyname(terminal_fd))
            assert transport.connected.wait(TIMEOUT_S)
            os.write(controller_fd, b"boot noise\xdb" + encode_frame(packet) + encode_frame(b"partial frame")[:6])
            wait_until(lambda packet=packet: packet in received, f"packet {packet}")
            assert transport.send(b"reply")
            assert select.select([controller_fd], [], [], TIMEOUT_S)[0]
            assert os.read(controller_fd, 100) == encode_frame(b"reply")
            port_path.unlink()
            os.close(controller_fd)
            os.close(terminal_fd)
            wait_until(lambda: not transport.connected.is_set(), "the unplugged port to be closed")
    assert received == [b"first", b"second"]
