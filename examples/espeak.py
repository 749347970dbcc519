"""Text to speech for the examples. Any engine that gives samples will do."""

import io
import subprocess
import wave


def synthesise_speech(text):
    """Return mono 16-bit PCM and its sample rate, from espeak-ng (`apt install espeak-ng`)."""
    command = ["espeak-ng", "--stdin", "--stdout"]
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    with wave.open(io.BytesIO(process.stdout)) as reader:
        return reader.readframes(reader.getnframes()), reader.getframerate()
