"""The registry of wire messages, and their MessagePack encoding."""

import re
from typing import Any

import msgspec

from lipgate_errors import InputError
from lipgate_link.protocol import messages
from lipgate_link.protocol.errors import MalformedPacketError
from lipgate_link.protocol.header import PacketKind

MESSAGE_TYPES: dict[int, type[messages.Message]] = {
    message_type.kind: message_type
    for message_type in (
        messages.Join,
        messages.Ping,
        messages.Pong,
        messages.Bye,
        messages.Receipt,
        messages.SensorReading,
        messages.Beacon,
        messages.WitnessReport,
        messages.PacketObservations,
        messages.StreamStart,
        messages.AudioChunk,
        messages.LeaseRenewal,
        messages.StreamCut,
        messages.StreamProgress,
        messages.StreamOutcome,
        messages.SetFaceState,
        messages.MicrophoneChunk,
        messages.ApplianceHealth,
        messages.ApplianceNotice,
    )
}

_DECODERS = {kind: msgspec.msgpack.Decoder(message_type).decode for kind, message_type in MESSAGE_TYPES.items()}
_UNNUMBERED_DECODERS = _DECODERS | {PacketKind.READING: msgspec.msgpack.Decoder(messages.UnnumberedReading).decode}

encode_message = msgspec.msgpack.Encoder().encode


def decode_message(kind: int, payload: bytes, has_receipts: bool = True) -> Any:
    """Return an instance of `MESSAGE_TYPES[kind]`, or raise `MalformedPacketError`. Extra fields are ignored."""
    try:
        return (_DECODERS if has_receipts else _UNNUMBERED_DECODERS)[kind](payload)
    except KeyError:
        raise MalformedPacketError(f"a message of unknown kind {kind}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedPacketError(f"a malformed {PacketKind(kind).name.lower()} message: {error}") from None


def validate_message[MessageT: messages.Message](message: MessageT) -> MessageT:
    """Return `message` as its receiver would decode it, or raise an `InputError` that names the invalid field."""
    try:
        return msgspec.convert(msgspec.structs.astuple(message), type(message))
    except msgspec.ValidationError as error:
        description = str(error).partition(" - at ")[0].replace("`", "")
        field_index = re.search(r" - at .*?(\d+)", str(error))
        field_name = message.__struct_fields__[int(field_index[1])] if field_index else type(message).__name__
        raise InputError(f"{field_name}: {description}") from None
