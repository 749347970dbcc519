"""The paths by which packets reach the gateway: a serial sink, the speech connection and the inbound queue."""

import asyncio
import os
import select
import threading

from lipgate_gateway.mqtt import inbound_queue
from lipgate_link.transports.serial import SlipDecoder, encode_frame
from tests.support.gateways import PCM, GatewayHarness
from tests.support.serial_port import VirtualSerialPort
from tests.support.waiting import wait_until


class NoisySerialTransport:
    """A device's transport that sends noise and a truncated frame before each packet."""

    def __init__(self, port, on_packet):
        self.connected = threading.Event()
        self._port = port
        self._on_packet = on_packet

    def start(self):
        self.connected.set()
        self._reader_thread = threading.Thread(target=self._read_packets)
        self._reader_thread.start()

    def send(self, packet):
        frame = encode_frame(packet)
        self._port.write(b"noise\xdb" + frame[:-9] + frame)

    def close(self):
        if self.connected.is_set():
            self.connected.clear()
            self._reader_thread.join()

    def _read_packets(self):
        decoder = SlipDecoder()
        while self.connected.is_set():
            readable, _, _ = select.select([self._port.device_fd], [], [], 0.02)
            if readable:
                for packet in decoder.feed_bytes(os.read(self._port.device_fd, 4096)):
                    self._on_packet(packet)


def test_serial_sink_recovers_from_noise_truncated_frames_and_unplugging(tmp_path):
    with (
        VirtualSerialPort(tmp_path / "sink") as port,
        GatewayHarness(tmp_path / "site", f'[[serial]]\nport = "{port.path}"') as gateway,
    ):

        def list_errors():
            return gateway.call_operation("status")["problems"]

        wait_until(lambda: not list_errors(), "the gateway to open the port")
        bundle = gateway.enrol_device("node")
        node = gateway.connect_device(bundle, lambda _, on_packet: NoisySerialTransport(port, on_packet)).join_session()
        node.send_reading(heat=1.0)

        node.transport.close()
        port.unplug()
        assert str(port.path) in wait_until(list_errors, "the gateway to report the unplugged port")[0]
        port.plug_in()
        node.transport.start()
        wait_until(lambda: not list_errors(), "the gateway to reopen the port")

        node.send_reading(heat=2.0)
        readings = gateway.call_operation("readings", name="node")
        assert [reading["values"]["heat"] for reading in readings] == [1.0, 2.0]


def test_speech_does_not_share_the_connection_of_the_nodes(tmp_path):
    with GatewayHarness(tmp_path / "site") as gateway:
        panel = gateway.add_device("panel", "appliance")
        voice = gateway.add_device("voice", "voice", grants={"*": "normal"})
        gateway.daemon.transports.main_connection.close()
        assert voice.play_speech("panel").result == "played"
        assert panel.received_pcm == PCM


def test_congested_queue_drops_only_the_messages_of_the_flooding_sender():
    message_count = 100_000

    async def flood_queue():
        delivered = []
        queue = inbound_queue.InboundQueue(delivered.extend)
        for index in range(message_count):
            queue.put("normal" if index % 1000 == 0 else "flooder", b"x")
        queue.close()
        return [origin for origin, _ in delivered], queue.dropped_count

    origins, dropped_count = asyncio.run(flood_queue())
    assert origins.count("normal") == 100
    assert len(origins) <= inbound_queue.CONGESTION_MESSAGE_COUNT + 2 * inbound_queue.CONGESTED_MESSAGES_PER_ORIGIN
    assert len(origins) + dropped_count == message_count
