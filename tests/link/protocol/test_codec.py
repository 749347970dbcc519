from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from lipgate_errors import InputError
from lipgate_link.protocol import messages
from lipgate_link.protocol.codec import MESSAGE_TYPES, decode_message, encode_message, validate_message
from lipgate_link.protocol.errors import MalformedPacketError
from lipgate_link.protocol.header import PacketKind
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.mutation import FUZZ_ITERATIONS, MESSAGE_SAMPLES, generate_mutations

PROTOCOL_PAGE = (Path(__file__).parents[3] / "docs/protocol.md").read_text("utf-8")
HANDSHAKE_KINDS = {PacketKind.HELLO, PacketKind.WELCOME, PacketKind.RESET}


def test_every_encrypted_packet_kind_has_a_registered_message():
    assert set(MESSAGE_TYPES) == set(PacketKind) - HANDSHAKE_KINDS


def test_every_message_type_round_trips():
    assert {type(message) for message in MESSAGE_SAMPLES} == set(MESSAGE_TYPES.values())
    for message in MESSAGE_SAMPLES:
        assert decode_message(message.kind, encode_message(message)) == validate_message(message) == message


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "21", None])
def test_reading_value_must_be_a_finite_number(value):
    with pytest.raises(MalformedPacketError):
        decode_message(PacketKind.READING, msgspec.msgpack.encode([1, 1, {"t": value}]))


def test_validation_error_names_the_field():
    with pytest.raises(InputError, match=r"^sample_rate: Expected int >= 8000"):
        validate_message(messages.StreamStart(0, 0, "lobby", 100))


def test_mutated_payload_decodes_or_raises_malformed_packet_error():
    for message in MESSAGE_SAMPLES:
        for payload in generate_mutations([encode_message(message)], FUZZ_ITERATIONS // 10):
            with suppress(MalformedPacketError):
                assert isinstance(decode_message(message.kind, payload), type(message))


@pytest.mark.parametrize(
    ("message_type", "fields"),
    [(messages.StreamCut, [1, ""]), (messages.StreamOutcome, [1, "played", ""])],
)
def test_reason_code_is_an_optional_trailing_field(message_type, fields):
    payload_without_code = msgspec.msgpack.encode(fields)
    assert decode_message(message_type.kind, payload_without_code).reason_code == ""
    assert msgspec.msgpack.decode(encode_message(message_type(*fields, ReasonCode.DELAYED))) == [*fields, "delayed"]
    future_payload = msgspec.msgpack.encode([*fields, "future_code", "future field"])
    assert decode_message(message_type.kind, future_payload).reason_code == "future_code"


def test_protocol_page_lists_every_message_with_its_fields_in_order():
    rows = [line.split("|")[1:-1] for line in PROTOCOL_PAGE.splitlines()]
    documented_fields = {(row[0].strip(), row[1].strip()): row[-1].split("`")[1::2] for row in rows if len(row) > 1}
    for kind, message_type in MESSAGE_TYPES.items():
        name = kind.name.lower().replace("_", " ")
        assert documented_fields[str(kind.value), name] == list(message_type.__struct_fields__)


def test_protocol_page_lists_every_reason_code():
    assert [code for code in ReasonCode if f"`{code}`" not in PROTOCOL_PAGE] == []
