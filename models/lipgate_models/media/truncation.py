"""Truncation checks for containers that FFmpeg reads in part without an error. All need a seekable source."""

import io

from lipgate_models.media.source import MediaSource

_OGG_MAX_PAGE_BYTES = 65307
_OGG_HEADER_BYTES = 27  # The last byte is the number of entries in the segment table that follows.
_EBML_MAX_ID_BYTES = 4
_EBML_MAX_SIZE_BYTES = 8
_EBML_LOOKAHEAD_BYTES = 18  # two variable-length integers, also if both are invalid
_ID3_HEADER_BYTES = 10
_XING_SEARCH_BYTES = 64


def has_complete_ogg_page(source: MediaSource) -> bool:
    """Return True if the last Ogg page is as long as its segment table declares."""
    start_position = source.tell()
    source.seek(-min(source.count_remaining_bytes(), _OGG_MAX_PAGE_BYTES), io.SEEK_END)
    tail = source.read_fully(_OGG_MAX_PAGE_BYTES)
    source.seek(start_position)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES:
        return False
    payload_offset = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) >= payload_offset + sum(page[_OGG_HEADER_BYTES:payload_offset])


def has_complete_matroska_element(source: MediaSource) -> bool:
    """Return True if the last element ends within the file.

    A browser's recording declares no total size, so this descends into elements of unknown size and skips the others.
    """
    start_position = source.tell()
    end_position = start_position + source.count_remaining_bytes()
    position = start_position
    while position < end_position:
        source.seek(position)
        header = source.read_fully(_EBML_LOOKAHEAD_BYTES).ljust(_EBML_LOOKAHEAD_BYTES, b"\x80")
        id_bytes = _get_ebml_integer_bytes(header[0])
        size_bytes = _get_ebml_integer_bytes(header[id_bytes])
        if id_bytes > _EBML_MAX_ID_BYTES or size_bytes > _EBML_MAX_SIZE_BYTES:
            break  # This is not an element, but FFmpeg may resynchronise.
        unknown_size = (1 << 7 * size_bytes) - 1
        element_size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown_size
        position += id_bytes + size_bytes
        if element_size != unknown_size:
            position += element_size
    source.seek(start_position)
    return position <= end_position


def has_xing_header(source: MediaSource) -> bool:
    """Return True if an MP3 file declares its exact duration. This moves the file position."""
    source.seek(0)
    id3_header = source.read_fully(_ID3_HEADER_BYTES)
    first_frame_offset = 0
    if id3_header.startswith(b"ID3"):
        tag_bytes = sum(byte << 7 * (3 - index) for index, byte in enumerate(id3_header[6:]))  # a synchsafe integer
        first_frame_offset = _ID3_HEADER_BYTES + tag_bytes
    source.seek(first_frame_offset)
    first_frame = source.read_fully(_XING_SEARCH_BYTES)
    return b"Xing" in first_frame or b"Info" in first_frame


def _get_ebml_integer_bytes(first_byte: int) -> int:
    """Return the length of a variable-length integer: one more than the leading zero bits of its first byte."""
    return 9 - first_byte.bit_length()
