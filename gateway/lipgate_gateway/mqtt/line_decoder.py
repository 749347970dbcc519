"""Framing for serial sources that send one message per line."""

MAX_SERIAL_LINE_BYTES = 256


class LineDecoder:
    """Splits a byte stream into lines, and drops those that are blank or too long."""

    def __init__(self) -> None:
        self._partial_line = b""

    def feed_bytes(self, data: bytes) -> list[bytes]:
        *lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[: MAX_SERIAL_LINE_BYTES + 1]  # one extra byte marks it as too long
        return [line for line in lines if line.strip() and len(line) <= MAX_SERIAL_LINE_BYTES]
