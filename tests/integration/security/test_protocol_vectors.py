"""The published vectors, against lipgate and against an independent implementation of docs/protocol.md."""

import hashlib
import hmac
import json
import os
import struct
import zlib
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESCCM, AESGCM

from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.core.events import ReadingReceived
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.keys import Bundle
from lipgate_link.node import Node
from lipgate_link.phrases import decrypt_phrase
from lipgate_link.protocol.header import compute_packet_digest
from lipgate_link.transports.serial import encode_frame
from tests.support.site import VirtualSite, generate_tone

VECTORS = json.loads((Path(__file__).parents[3] / "docs/protocol-vectors.json").read_text())
DEVICE_NAME = VECTORS["name"]
BINARY = {name: bytes.fromhex(text) for name, text in VECTORS.items() if isinstance(text, str) and name != "name"}

# From the protocol page, deliberately not imported from lipgate
HELLO = 1
WELCOME = 2
JOIN = 3
RESET = 4
READING = 16
START = 32
AUDIO = 33
LEASE_RENEWAL = 34
OUTCOME = 37
TAG_BYTES = 8


class ReferenceDevice:
    """A minimal device that uses no lipgate code."""

    def __init__(self, name, key):
        self.name = name.encode()
        self.key = key
        self.header_size = 11 + len(name)
        self.handshake_key = self.derive_key(b"handshake", b"", 32)

    def derive_key(self, purpose, salt, size):
        pseudorandom_key = hmac.digest(salt, self.key, "sha256")
        info = b"lipgate 1 %b %b" % (purpose, self.name)
        first_block = hmac.digest(pseudorandom_key, info + b"\1", "sha256")
        second_block = hmac.digest(pseudorandom_key, first_block + info + b"\2", "sha256")
        return (first_block + second_block)[:size]

    def build_header(self, kind, counter, session_id):
        return struct.pack(">BBI4sB", 1, kind, counter, session_id, len(self.name)) + self.name

    def sign_packet(self, kind, body):
        content = self.build_header(kind, 0, bytes(4)) + body
        return content + hmac.digest(self.handshake_key, content, "sha256")[:TAG_BYTES]

    def encrypt_packet(self, kind, payload, cleartext=b""):
        header = self.build_header(kind, self.counter, self.session_id) + cleartext
        self.counter += 1
        return header + AESCCM(self.up_key, TAG_BYTES).encrypt(self.iv + header[2:6], payload, header)

    def decrypt_packet(self, packet):
        header = packet[: self.header_size]
        return AESCCM(self.down_key, TAG_BYTES).decrypt(self.iv + header[2:6], packet[self.header_size :], header)

    def build_hello(self, nonce):
        self.nonce = nonce
        return self.sign_packet(HELLO, nonce)

    def build_join(self, welcome, payload):
        nonces = welcome[self.header_size : -TAG_BYTES]
        assert welcome == self.sign_packet(WELCOME, nonces)
        assert nonces.startswith(self.nonce)
        secret = self.derive_key(b"session", nonces, 45)
        self.up_key, self.down_key, self.iv, self.session_id = struct.unpack("16s16s9s4s", secret)
        self.counter = 0
        return self.encrypt_packet(JOIN, payload, nonces)


def create_counting_source(first_byte):
    return lambda size: bytes(range(first_byte, first_byte + size))


def get_reply(gateway, packet, now):
    _, replies = gateway.receive_packet(packet, now)
    return replies[0].data


def test_reference_device_reproduces_the_vectors():
    device = ReferenceDevice(DEVICE_NAME, BINARY["key"])
    assert device.build_hello(BINARY["device_nonce"]) == BINARY["hello"]
    assert device.sign_packet(WELCOME, BINARY["device_nonce"] + BINARY["gateway_nonce"]) == BINARY["welcome"]
    join_payload = b"\x91\xcd" + struct.pack(">H", *VECTORS["join_fields"])
    assert device.build_join(BINARY["welcome"], join_payload) == BINARY["join"]
    for name in "handshake_key", "up_key", "down_key", "iv", "session_id":
        assert getattr(device, name) == BINARY[name]
    pong_payload = b"\x91\xce" + struct.pack(">I", *VECTORS["pong_fields"])
    assert device.decrypt_packet(BINARY["pong"]) == BINARY["pong_payload"] == pong_payload

    reading = device.encrypt_packet(READING, BINARY["reading_payload"])
    assert reading == BINARY["reading"]
    assert int.from_bytes(hashlib.sha256(reading).digest()[:4]) >> 2 == VECTORS["reading_mark"]
    frame_body = reading + struct.pack(">I", zlib.crc32(b"L" + reading))
    escaped_body = frame_body.replace(b"\xdb", b"\xdb\xdd").replace(b"\xc0", b"\xdb\xdc")
    assert b"\xc0%b\xc0" % escaped_body == BINARY["reading_frame"]
    assert device.sign_packet(RESET, device.session_id + reading[-TAG_BYTES:]) == BINARY["reset"]

    phrase_header = BINARY["phrase_file"][:32]
    secret = device.derive_key(b"phrase", phrase_header[16:], 28)
    payload = AESGCM(secret[:16]).decrypt(secret[16:], BINARY["phrase_file"][32:], phrase_header + b"floor-3")
    assert b"Third floor" in payload


def test_lipgate_reproduces_the_vectors():
    record = DeviceRecord(DEVICE_NAME, "node", BINARY["key"])
    gateway = GatewayEngine([record], random_bytes=create_counting_source(0xB0))
    assert get_reply(gateway, BINARY["hello"], 500) == BINARY["welcome"]
    assert get_reply(gateway, BINARY["join"], 500.25) == BINARY["pong"]
    events, _ = gateway.receive_packet(BINARY["reading"], 501)
    assert events == [ReadingReceived(DEVICE_NAME, "learning", {"temperature": 21.5})]
    assert get_reply(GatewayEngine([record]), BINARY["reading"], 9) == BINARY["reset"]
    assert compute_packet_digest(BINARY["reading"]) == VECTORS["reading_mark"]
    assert encode_frame(BINARY["reading"]) == BINARY["reading_frame"]
    assert decrypt_phrase(BINARY["phrase_file"], "floor-3", BINARY["key"], DEVICE_NAME).pcm == b"\1\0\2\0"


def test_lipgate_reproduces_the_receipt_exchange():
    join, first_receipt, lost_reading, first_ping, missing_receipt, resent_reading, second_ping, stored_receipt = (
        bytes.fromhex(step["packet"]) for step in VECTORS["receipt_exchange"]
    )
    gateway = GatewayEngine(
        [DeviceRecord(DEVICE_NAME, "node", BINARY["key"])], random_bytes=create_counting_source(0xB0)
    )
    assert get_reply(gateway, BINARY["hello"], 500) == BINARY["welcome"]
    assert get_reply(gateway, join, 500.25) == first_receipt
    assert get_reply(gateway, first_ping, 501) == missing_receipt
    [event], _ = gateway.receive_packet(resent_reading, 501.5)
    assert (event.values, event.age_s) == ({"temperature": 21.5}, 0.25)
    assert get_reply(gateway, second_ping, 506) == stored_receipt

    node = Node(Bundle(DEVICE_NAME, "node", BINARY["key"]), 0, random_bytes=create_counting_source(0xA0))
    node.poll(2)
    node.receive(BINARY["welcome"], 2.25)
    node.receive(first_receipt, 2.5)
    node.read({"temperature": 21.5}, 3)
    node.poll(3)
    node.receive(missing_receipt, 3.25)
    node.poll(8)
    assert not node.is_delivery_complete
    node.receive(stored_receipt, 8.25)
    assert node.is_delivery_complete
    assert node.outgoing() == [BINARY["hello"], join, lost_reading, first_ping, resent_reading, second_ping]


def test_reference_device_reports_and_speaks_with_other_number_encodings():
    site = VirtualSite()

    def exchange_packet(packet):
        site.inject_packet("up", "", packet)
        site.run_for(0.02)
        return site.recorded_packets[-1].data

    def join_session(device):
        welcome = exchange_packet(device.build_hello(os.urandom(16)))
        return exchange_packet(device.build_join(welcome, b"\x91\x00"))

    site.apply_step(site.gateway.enrol_device(DeviceRecord(DEVICE_NAME, "node", BINARY["key"])))
    node = ReferenceDevice(DEVICE_NAME, BINARY["key"])
    voice = ReferenceDevice("assistant", site.get_bundle("assistant").key)
    join_session(node)
    pong = join_session(voice)

    # An integer uptime, a 32-bit float and an unknown extra field
    exchange_packet(
        node.encrypt_packet(READING, b"\x94\x00\x07\x81\xa1t\xca" + struct.pack(">f", 21.5) + b"\xa6future")
    )
    assert site.get_events(ReadingReceived) == [ReadingReceived(DEVICE_NAME, "learning", {"t": 21.5})]

    payload_prefix = b"\x94\x00" + voice.decrypt_packet(pong)[1:]  # an array of four: stream 0, the echo, ...
    exchange_packet(voice.encrypt_packet(START, payload_prefix + b"\xa5lobby\xcd\x3e\x80"))
    exchange_packet(voice.encrypt_packet(AUDIO, payload_prefix + b"\x00\xc5\x0c\x80" + generate_tone(0.1)))
    exchange_packet(voice.encrypt_packet(LEASE_RENEWAL, payload_prefix + b"\xcd\x06\x40\xc3"))
    site.run_for(0.5)
    (outcome,) = site.get_recorded_packets("down", "assistant", OUTCOME)
    assert voice.decrypt_packet(outcome) == b"\x94\x00\xa6played\xa0\xa0"
    assert site.lobby.audible_seconds == 0.1
