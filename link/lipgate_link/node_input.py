"""The input of `lipgate node`: one JSON object per line, written by a sensor program."""

import binascii
from typing import Annotated

import msgspec
from msgspec import Meta

from lipgate_errors import InputError
from lipgate_link.node import Node
from lipgate_link.protocol.header import MAX_PACKET_BYTES
from lipgate_link.protocol.messages import MAX_RSSI_DBM, MIN_RSSI_DBM, FiniteNumber, ShortText

MAX_LINE_BYTES = 2 * MAX_PACKET_BYTES + 256  # a packet in hexadecimal, and the JSON around it

_EXPECTED_FORMAT = '{"temperature": 21.5} or {"packet": "<hex>", "rssi": -70}'


class _ObservationLine(msgspec.Struct):
    packet_hex: str = msgspec.field(name="packet")
    rssi: Annotated[float, Meta(ge=MIN_RSSI_DBM, le=MAX_RSSI_DBM)]


def handle_input_line(node: Node, line: bytes, now: float) -> None:
    """Pass a reading or an observed packet to `node`. A blank line is ignored; any other raises `InputError`."""
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"longer than {MAX_LINE_BYTES} bytes")
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return
        fields = msgspec.json.decode(text, type=dict[ShortText, bool | FiniteNumber | str | None])
        if "packet" in fields:
            observation = msgspec.convert(fields, _ObservationLine)
            node.overhear(binascii.unhexlify(observation.packet_hex.replace(" ", "")), observation.rssi)
            return
    except (ValueError, RecursionError) as error:  # includes the errors of Unicode, msgspec and binascii
        raise InputError(f"not like {_EXPECTED_FORMAT}: {error}") from None
    if text_fields := [name for name, value in fields.items() if isinstance(value, str)]:
        raise InputError(f"{text_fields[0]!r} is text; a reading is a number, true or false")
    if values := {name: float(value) for name, value in fields.items() if value is not None}:
        node.read(values, now)
