from itertools import batched

from hypothesis import given
from hypothesis import strategies as st

from lipgate_gateway.mqtt.line_decoder import MAX_SERIAL_LINE_BYTES, LineDecoder


@given(st.lists(st.binary(max_size=400).map(lambda line: line.replace(b"\n", b"x"))), st.integers(1, 500))
def test_decoded_lines_do_not_depend_on_chunk_size(lines, chunk_size):
    stream = b"".join(line + b"\n" for line in lines)
    decoder = LineDecoder()
    decoded = [line for chunk in batched(stream, chunk_size, strict=False) for line in decoder.feed_bytes(bytes(chunk))]
    assert decoded == [line for line in lines if line.strip() and len(line) <= MAX_SERIAL_LINE_BYTES]
