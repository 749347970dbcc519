"""Writes a Raspberry Pi camera's frames to standard output. Arguments: part of the model name, width, height.

picamera2 loads only under the system's Python, so this file runs there: it imports nothing from lipgate, and keeps to
Python 3.11's syntax. Each record is a HEADER and a payload: RGB pixels, or an error message if the height is 0.
"""

import os
import struct
import sys
from contextlib import suppress
from typing import BinaryIO

HEADER = struct.Struct("<II")  # payload size in bytes, height in pixels


def write_record(output: BinaryIO, payload: bytes, height: int) -> None:
    output.write(HEADER.pack(len(payload), height))
    output.write(payload)
    output.flush()


def capture_frames(output: BinaryIO, name: str, size: tuple[int, int]) -> None:
    try:
        from picamera2 import Picamera2
    except ImportError as error:
        raise OSError(f"picamera2 does not load ({error}): apt install python3-picamera2") from None
    models = [info["Model"] for info in Picamera2.global_camera_info()]
    indices = [index for index, model in enumerate(models) if name.lower() in model.lower()]
    if not indices:
        raise OSError(f"name={name!r} matches none of {models}; check the cable with `rpicam-hello`")
    camera = Picamera2(indices[0])  # the index in that list, which differs from the camera's `Num`
    camera.configure(camera.create_video_configuration({"size": size, "format": "BGR888"}))  # R, G, B in memory
    camera.start()
    while True:
        image = camera.capture_array()
        write_record(output, image.tobytes(), len(image))


def main() -> None:
    name, width, height = sys.argv[1:]
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # whatever a library prints must not enter the records
        try:
            capture_frames(output, name, (int(width), int(height)))
        except Exception as error:  # camera libraries raise whatever their drivers do
            write_record(output, (str(error) or type(error).__name__).encode(), 0)


if __name__ == "__main__":
    main()
