"""The speaker and microphone contracts, and how the hardware implementations handle unplugging."""

import math
import os
import subprocess
import sys
import threading
import types
import wave
from contextlib import closing

import numpy as np
import pytest

from lipgate_edge.devices import audio_lookup, portaudio
from lipgate_edge.devices.browser import Browser
from lipgate_edge.devices.files import FileMicrophone, FileSpeaker
from lipgate_edge.devices.pacing import PacedSpeaker
from lipgate_edge.devices.portaudio import PortAudioMicrophone, PortAudioSpeaker
from lipgate_edge.playback import PlaybackFinished, Player, SpeechStream
from lipgate_errors import InputError
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.hardware import NullSink
from tests.support.speech import encode_wav
from tests.support.waiting import wait_until

SAMPLE_RATE_HZ = 22050
TONE_HZ = 1000
MAX_PLAYBACK_ATTEMPTS = 3
PI_CARDS = """\
 0 [Device         ]: USB-Audio - USB Audio Device
                      C-Media USB Audio Device at usb-0000:01:00.0-1.3, full speed
 1 [vc4hdmi0       ]: vc4-hdmi - vc4-hdmi-0
                      vc4-hdmi-0
"""


def generate_tone(duration_s):
    times = np.arange(round(duration_s * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    return (0.5 * np.sin(2 * np.pi * TONE_HZ * times)).astype(np.float32)


def measure_frequency(samples, sample_rate):
    return np.abs(np.fft.rfft(samples, 4 * sample_rate)).argmax() / 4


def play_to_end(player, samples):
    def poll_finished_events():
        return [event for event in player.poll_events() if isinstance(event, PlaybackFinished)]

    player.play_recording(SpeechStream(object(), SAMPLE_RATE_HZ), samples)
    (event,) = wait_until(poll_finished_events, "the end of playback")
    return event


def assert_played(player, samples):
    """On a loaded machine the sound card may stall and be reopened, so a few attempts are allowed."""
    assert any(play_to_end(player, samples).outcome == "played" for _ in range(MAX_PLAYBACK_ATTEMPTS))


@pytest.fixture
def sink(monkeypatch):
    with NullSink() as sink:
        for name, value in sink.environment.items():
            monkeypatch.setenv(name, value)
        yield sink


@pytest.fixture
def cards_path(monkeypatch, tmp_path):
    monkeypatch.setattr(audio_lookup, "ALSA_CARDS_PATH", tmp_path / "cards")
    return tmp_path / "cards"


@pytest.mark.parametrize("kind", ["paced", "file", "browser", "portaudio"])
def test_speaker_pulls_samples_from_start_to_close(kind, request, tmp_path):
    speaker = {
        "paced": PacedSpeaker,
        "file": lambda: FileSpeaker(tmp_path / "out.wav"),
        "browser": lambda: Browser().speaker,
        "portaudio": lambda: request.getfixturevalue("sink") and PortAudioSpeaker("pulse"),
    }[kind]()
    player = Player()
    block_durations = []

    def pull_samples(sample_count, sample_rate, *arguments):
        block_durations.append(sample_count / sample_rate)
        return player.pull_samples(sample_count, sample_rate, *arguments)

    speaker.start(pull_samples)
    with closing(speaker):
        wait_until(lambda: len(block_durations) > 3 and speaker.problem is None, "blocks of silence")
        assert_played(player, generate_tone(0.1))
    block_count = len(block_durations)
    threading.Event().wait(0.05)
    assert len(block_durations) == block_count
    assert all(0.02 <= duration <= 0.03 for duration in block_durations)


def test_file_speaker_records_every_sample(tmp_path):
    player = Player()
    with closing(FileSpeaker(tmp_path / "out.wav", SAMPLE_RATE_HZ)) as speaker:
        speaker.start(player.pull_samples)
        assert_played(player, np.full(2205, 1000, np.int16))
    with wave.open(str(tmp_path / "out.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert samples[samples != 0].tolist() == [1000] * 2205


def test_speaker_resamples_and_survives_late_attachment_and_replugging(sink):
    sink.stop()
    player = Player()
    with closing(PortAudioSpeaker("PULSE")) as speaker:
        speaker.start(player.pull_samples)
        for _ in ("attached late", "replugged"):
            wait_until(lambda: "audio output" in (speaker.problem or ""), "the speaker's error")
            event = play_to_end(player, generate_tone(0.1))
            assert (event.outcome, event.reason_code) == ("cut", ReasonCode.SPEAKER_MISSING)
            sink.start()
            wait_until(lambda: speaker.problem is None, "the speaker reopening")
            with sink.record_audio() as read_samples:
                assert_played(player, generate_tone(0.2))
                wait_until(lambda: np.count_nonzero(read_samples()) > 0.1 * sink.SAMPLE_RATE_HZ, "the recorded tone")
                recorded = np.trim_zeros(read_samples(), "f")
                assert measure_frequency(recorded, sink.SAMPLE_RATE_HZ) == pytest.approx(TONE_HZ, abs=30)
            sink.stop()


class FaultyOutput:
    """A sound card on a simulated clock that always opens, and then requests audio for only `running_s` seconds."""

    STEP_S = 0.1

    def __init__(self, monkeypatch, running_s):
        self.running_s = running_s
        self._now = 0.0
        device = {"index": 0, "name": "faulty", "default_samplerate": 48000, "max_output_channels": 2}
        sounddevice = types.SimpleNamespace(RawOutputStream=self._open_stream)
        monkeypatch.setattr(portaudio, "import_sounddevice", lambda: sounddevice)
        monkeypatch.setattr(portaudio, "find_audio_device", lambda *_: device)
        monkeypatch.setattr(portaudio, "time", types.SimpleNamespace(monotonic=lambda: self._now))
        monkeypatch.setattr(portaudio._ReopeningStream, "_rescan_devices", lambda *_: None)
        monkeypatch.setattr(portaudio._ReopeningStream, "_open_streams", set())
        self._stream = portaudio._ReopeningStream("output", None, lambda *_: None)

    def collect_errors(self, duration_s):
        """Advance the clock by `duration_s`, and return the error message after each step."""
        errors = []
        for _ in range(round(duration_s / self.STEP_S)):
            self._now += self.STEP_S
            if self._stream.ensure_open() and self._now - self._open_time < self.running_s:
                self._callback(b"", 0, types.SimpleNamespace(outputBufferDacTime=0, currentTime=0), None)
            errors.append(self._stream.error_message)
        return errors

    def _open_stream(self, callback, **_):
        self._callback = callback
        self._open_time = self._now
        return types.SimpleNamespace(active=True, start=lambda: None, abort=lambda: None, close=lambda: None)


@pytest.mark.parametrize(("running_s", "detection_s"), [(0, 1.5), (0.3, 1.5), (3, 20)])
def test_output_that_keeps_stopping_is_reported_until_it_recovers(running_s, detection_s, monkeypatch):
    output = FaultyOutput(monkeypatch, running_s)
    output.collect_errors(detection_s)
    errors = output.collect_errors(200)
    assert all(error and error.startswith("the audio output stopped") for error in errors)
    assert int(errors[-1].split()[-2]) > 30
    output.running_s = math.inf
    assert output.collect_errors(portaudio.MAX_RECOVERY_S + 5)[-1] is None


def test_single_stop_is_reported_briefly(monkeypatch):
    output = FaultyOutput(monkeypatch, running_s=2)
    assert output.collect_errors(2.5) == [None] * 25
    errors = output.collect_errors(2)
    assert "the audio output stopped" in errors
    assert errors[-1] is None


def test_unknown_device_error_lists_available_devices(sink):
    with closing(PortAudioSpeaker("missing")) as speaker:
        speaker.start(Player().pull_samples)
        wait_until(lambda: "no audio output is named 'missing'" in speaker.problem, "the lookup error")
        assert "pulse" in speaker.problem


def test_missing_microphone_interrupts_speaker_only_for_new_card(sink, cards_path, monkeypatch, caplog):
    caplog.set_level("INFO", portaudio.__name__)
    monkeypatch.setattr(portaudio, "CALLBACK_TIMEOUT_S", 30)
    player = Player()
    microphone = PortAudioMicrophone("missing")
    reader_thread = threading.Thread(target=list, args=(microphone.chunks(),))
    with closing(PortAudioSpeaker("pulse")) as speaker, closing(microphone):
        speaker.start(player.pull_samples)
        wait_until(lambda: speaker.problem is None, "the speaker opening")
        reader_thread.start()
        wait_until(lambda: "missing" in microphone.problem, "the microphone's error")
        assert_played(player, generate_tone(0.3))
        assert caplog.text.count("audio output: pulse") == 1
        cards_path.write_text(" 1 [USB            ]: USB-Audio")
        wait_until(lambda: caplog.text.count("audio output: pulse") == 2, "the speaker reopening")
        assert_played(player, generate_tone(0.1))
    reader_thread.join()


def test_missing_speaker_rescans_devices_while_microphone_is_open(sink, caplog):
    caplog.set_level("INFO", portaudio.__name__)
    microphone = PortAudioMicrophone("pulse")
    reader_thread = threading.Thread(target=list, args=(microphone.chunks(),))
    with closing(PortAudioSpeaker("missing")) as speaker, closing(microphone):
        reader_thread.start()
        wait_until(lambda: microphone.problem is None, "the microphone opening")
        speaker.start(Player().pull_samples)
        wait_until(lambda: caplog.text.count("audio input: pulse") > 1, "the microphone reopening after a rescan")
    reader_thread.join()


@pytest.mark.parametrize(
    ("name", "expected_index"), [("vc4-hdmi-0", 3), ("HDMI", 3), ("MAI PCM", 3), ("vc4hdmi0", 3), ("usb", 0)]
)
def test_pi_hdmi_is_never_opened_as_raw_device(name, expected_index, cards_path, monkeypatch):
    cards_path.write_text(PI_CARDS)
    names = ["USB Audio Device: - (hw:0,0)", "vc4-hdmi-0: MAI PCM i2s-hifi-0 (hw:1,0)", "default", "vc4hdmi0"]
    devices = [{"name": name, "index": index, "max_output_channels": 2} for index, name in enumerate(names)]
    monkeypatch.setitem(sys.modules, "sounddevice", types.SimpleNamespace(query_devices=lambda: devices))
    monkeypatch.setenv("ALSA_CONFIG_PATH", "/site.conf")
    assert audio_lookup.find_audio_device("output", name)["index"] == expected_index
    assert os.environ["ALSA_CONFIG_PATH"] == f"/site.conf:{audio_lookup.HDMI_ALSA_CONFIG}"


def test_hdmi_configuration_opens_the_cards_default_device(sink, tmp_path):
    config_path = tmp_path / "asound.conf"
    config_path.write_text("pcm.!sysdefault { @args [ CARD ] @args.CARD { type string } type null }")
    config_paths = f"{audio_lookup.SYSTEM_ALSA_CONFIG}:{config_path}:{audio_lookup.HDMI_ALSA_CONFIG}"
    environment = os.environ | {"ALSA_CONFIG_PATH": config_paths}
    listing = subprocess.run([sys.executable, "-m", "sounddevice"], env=environment, capture_output=True, text=True)
    assert "vc4hdmi1, ALSA" in listing.stdout, listing.stderr


@pytest.mark.parametrize("kind", ["file", "portaudio"])
def test_microphone_yields_its_input_until_closed(kind, request, tmp_path):
    player = Player()
    speaker = PortAudioSpeaker("pulse")
    if kind == "file":
        (tmp_path / "in.wav").write_bytes(encode_wav(generate_tone(1), SAMPLE_RATE_HZ))
        microphone = FileMicrophone(tmp_path / "in.wav")
    else:
        request.getfixturevalue("sink")
        microphone = PortAudioMicrophone("pulse")
        speaker.start(player.pull_samples)
        wait_until(lambda: speaker.problem is None, "the speaker opening")
        player.play_recording(SpeechStream("tone", SAMPLE_RATE_HZ), generate_tone(120))
    chunks = []
    with closing(speaker):
        for chunk in microphone.chunks():
            if chunk.any():
                chunks.append(chunk)
            if sum(map(len, chunks)) > 0.2 * microphone.rate:
                microphone.close()
    assert chunks[0].dtype == np.float32
    assert measure_frequency(np.concatenate(chunks), microphone.rate) == pytest.approx(TONE_HZ, abs=30)


def test_file_microphone_error_names_the_file(tmp_path):
    (tmp_path / "in.wav").write_text("words")
    with pytest.raises(InputError, match=r"in\.wav"):
        FileMicrophone(tmp_path / "in.wav")
