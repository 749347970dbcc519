"""`lipgate stream` as a process, with real pipes, sockets, audio devices, a browser and an X server."""

import asyncio
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import pytest
from gpiozero import AngularServo
from gpiozero.pins.mock import MockFactory, MockPWMPin
from playwright.sync_api import expect, sync_playwright
from pythonosc.osc_packet import OscPacket

from lipgate.cli import main
from lipgate_edge.streaming.vmc import encode_datagrams
from lipgate_models.face.visemes import POSES
from tests.support.brokers import find_free_port
from tests.support.browser import find_chromium
from tests.support.hardware import NullSink, Xvfb
from tests.support.programs import require_program
from tests.support.speech import encode_pcm, encode_wav, load_speech
from tests.support.waiting import wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"
SPEECH = load_speech("welcome")[:12000]
SPEECH_FRAME_COUNT = 38
RAW_STDIN = ("-", "--rate", "16000")
RECORD_MOUTH_HEIGHTS_SCRIPT = """() => {
    const mouth = document.getElementById("mouth");
    window.heights = [];
    new MutationObserver(() => heights.push(mouth.getBBox().height)).observe(mouth, {attributes: true});
}"""


@pytest.fixture
def wav_path(tmp_path):
    path = tmp_path / "speech.wav"
    path.write_bytes(encode_wav(SPEECH))
    return str(path)


@contextmanager
def start_stream(*arguments, **environment):
    command = [sys.executable, "-m", "lipgate", "stream", *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def write_audio(process, samples=SPEECH):
    process.stdin.write(encode_pcm(samples))
    process.stdin.flush()


def read_utterance_frames(process):
    frames = [json.loads(process.stdout.readline())]
    while frames[-1]["speaking"]:
        frames.append(json.loads(process.stdout.readline()))
    return frames


def read_url(process, prefix=b"frames:"):
    return next(line for line in process.stderr if line.startswith(prefix)).decode().split()[1]


def decode_osc_messages(datagram):
    return [timed_message.message for timed_message in OscPacket(datagram).messages]


def get_blend_weights(messages):
    return dict(message.params for message in messages[2:-1])


def test_file_produces_the_same_frames_as_animate(wav_path, tmp_path, capsys):
    csv_path = tmp_path / "landmarks.csv"
    assert main(["stream", wav_path]) == 0
    assert main(["animate", wav_path, "-o", str(csv_path)]) == 0
    *frames, rest_frame = map(json.loads, capsys.readouterr().out.splitlines())
    assert list(rest_frame) == ["t", "speaking", "jaw", "visemes", "blendshapes", "landmarks"]
    assert (rest_frame["t"], rest_frame["speaking"], rest_frame["jaw"]) == (0.75, False, 0)
    rows = [[frame["t"], *np.ravel(frame["landmarks"])] for frame in frames]
    np.testing.assert_allclose(rows, np.loadtxt(csv_path, delimiter=",", skiprows=1), atol=2e-3)


def test_open_pipe_is_played_one_utterance_at_a_time():
    with (
        NullSink() as sink,
        sink.record_audio() as get_recording,
        start_stream(*RAW_STDIN, "--play", **sink.environment) as process,
    ):
        for utterance_count in (1, 2):
            write_audio(process)
            frames = read_utterance_frames(process)
            assert frames[-1]["t"] == 0.75 * utterance_count
            assert max(frame["jaw"] for frame in frames) > 0.2
        process.stdin.close()
        assert process.wait(60) == 0
        expected_energy = 2 * np.square(SPEECH).sum() * sink.SAMPLE_RATE_HZ / 16000
        wait_until(lambda: np.square(get_recording()).sum() > 0.5 * expected_energy, "the audio to reach the sink")


def test_microphone_opens_the_mouth_and_sigterm_closes_it(wav_path):
    with NullSink() as sink, start_stream("--microphone", "--fields", "jaw", **sink.environment) as process:
        assert json.loads(process.stdout.readline())["jaw"] < 0.05
        subprocess.run([require_program("paplay"), wav_path], env=os.environ | sink.environment, check=True)
        assert any(json.loads(line)["jaw"] > 0.2 for line in process.stdout)
        process.terminate()
        last_frame = json.loads(process.stdout.readlines()[-1])
        assert process.wait(60) == 128 + signal.SIGTERM
        assert (last_frame["speaking"], last_frame["jaw"]) == (False, 0)
        assert b"leaked" not in process.stderr.read()


def test_closed_stdout_ends_the_process_silently_while_stdin_is_open():
    with start_stream(*RAW_STDIN) as process:
        process.stdout.close()
        write_audio(process)
        assert process.wait(60) == 128 + signal.SIGPIPE
        assert process.stderr.read() == b""


def test_truncated_input_is_streamed_and_then_reported():
    with start_stream("-") as process:
        stdout, stderr = process.communicate(encode_wav(SPEECH)[:8044], timeout=60)
    assert process.returncode == 1
    assert json.loads(stdout.splitlines()[-1])["t"] == 0.25
    assert b"standard input is truncated" in stderr


def test_vmc_frames_reach_an_osc_receiver(wav_path):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        receiver.settimeout(60)
        assert main(["stream", wav_path, "--vmc", str(receiver.getsockname()[1])]) == 0
        bundles = [decode_osc_messages(receiver.recv(2000)) for _ in range(SPEECH_FRAME_COUNT + 1)]
    expected_addresses = [f"/VMC/Ext/{name}" for name in ["OK", "T", *["Blend/Val"] * 5, "Blend/Apply"]]
    assert all([message.address for message in bundle] == expected_addresses for bundle in bundles)
    assert max(sum(get_blend_weights(bundle).values()) for bundle in bundles) > 0.7
    assert get_blend_weights(bundles[-1]) == dict.fromkeys("AIUEO", 0)


def test_vmc_weights_match_the_viseme_and_datagrams_fit_the_mtu():
    def encode_and_decode_weights(viseme, use_arkit=False):
        datagrams = list(encode_datagrams(0, POSES[viseme], use_arkit))
        assert max(map(len, datagrams)) <= 1400
        return get_blend_weights([message for datagram in datagrams for message in decode_osc_messages(datagram)])

    for viseme, vowel in zip(["aa", "ih", "ou", "E", "oh"], "AIUEO", strict=True):
        assert encode_and_decode_weights(viseme)[vowel] > 0.6
    assert not any(encode_and_decode_weights("PP").values())
    arkit_weights = encode_and_decode_weights("aa", use_arkit=True)
    assert arkit_weights["JawOpen"] > 0.4
    assert "EyeBlinkLeft" not in arkit_weights


def test_websocket_waits_for_a_client_with_the_token_and_an_allowed_origin(wav_path):
    allowed_origin = "http://localhost:5173"

    async def receive_frames(url):
        rejected_requests = [(url.partition("?")[0], None, 401), (url, "http://localhost:1", 403)]
        async with aiohttp.ClientSession() as session:
            for request_url, origin, expected_status in rejected_requests:
                with pytest.raises(aiohttp.WSServerHandshakeError) as error:
                    await session.ws_connect(request_url, origin=origin)
                assert error.value.status == expected_status
            async with session.ws_connect(url, origin=allowed_origin) as client:
                return [message.json() async for message in client], client.close_code

    with start_stream(wav_path, "--websocket", "0", "--origin", allowed_origin, "--fields", "rig") as process:
        frames, close_code = asyncio.run(receive_frames(read_url(process)))
        assert process.wait(60) == 0
    assert [frame["t"] for frame in frames] == [*(np.arange(SPEECH_FRAME_COUNT) / 50), 0.75]
    assert close_code == aiohttp.WSCloseCode.OK
    assert max(frame["rig"]["gap"] for frame in frames) > 0.2


def test_page_server_does_not_serve_hidden_files_or_files_outside_its_directory(tmp_path):
    page_directory = tmp_path / "page"
    page_directory.mkdir()
    for name in ("page/index.html", "page/.env", "secret"):
        (tmp_path / name).write_text(name)
    (page_directory / "link").symlink_to(tmp_path / "secret")

    async def fetch_statuses(base_url):
        async with aiohttp.ClientSession(headers={"Authorization": "Bearer test-token"}) as session:
            return [(await session.get(base_url + path)).status for path in ("/", "/.env", "/link", "/..%2Fsecret")]

    arguments = *RAW_STDIN, "--websocket", "0", "--page", page_directory
    with start_stream(*arguments, LIPGATE_STREAM_TOKEN="test-token") as process:
        base_url = read_url(process).replace("ws:", "http:").partition("/frames")[0]
        assert asyncio.run(fetch_statuses(base_url)) == [200, 404, 404, 404]


def test_example_page_starts_at_rest_moves_its_mouth_and_follows_a_second_run(tmp_path, wav_path):
    options = "--websocket", find_free_port(), "--page", EXAMPLES_DIRECTORY / "web_page"
    environment = {"XDG_STATE_HOME": str(tmp_path)}
    with start_stream(*RAW_STDIN, *options, **environment) as process, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium()).new_page()
        page_errors = []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(read_url(process, b"page:"), timeout=120_000)
        expect(page.get_by_role("status")).to_have_text("waiting for speech", timeout=60_000)
        assert page.locator("#head").bounding_box()["height"] > 100
        page.evaluate(RECORD_MOUTH_HEIGHTS_SCRIPT)
        write_audio(process)
        process.stdin.close()
        expect(page.get_by_role("status")).to_have_text("the stream has ended", timeout=60_000)
        heights = page.evaluate("heights")
        process.wait(60)
        with start_stream(wav_path, *options, **environment):
            page.wait_for_function(f"heights.length == {2 * len(heights)}", timeout=120_000)
    assert page_errors == []
    assert len(heights) == SPEECH_FRAME_COUNT + 1
    assert max(heights) > 0.05
    assert heights[-1] < 0.01


def test_example_servo_follows_the_jaw(wav_path, capsys):
    main(["stream", wav_path, "--fields", "jaw"])
    lines = capsys.readouterr().out.splitlines()
    drive_servo = runpy.run_path(str(EXAMPLES_DIRECTORY / "servo_jaw.py"))["drive_servo"]
    pin_factory = MockFactory(pin_class=MockPWMPin)
    with AngularServo(18, initial_angle=10, pin_factory=pin_factory) as servo:
        drive_servo(lines[:-1], servo, closed_angle=10, open_angle=55)
        duty_cycles = [pin_state.state for pin_state in pin_factory.pin(18).states]
    angles = (np.array(duty_cycles[1:]) * 20 - 1.5) * 180  # pulses of 1 to 2 ms in a 20 ms period span 180 degrees
    assert angles.max() == pytest.approx(10 + 45 * max(json.loads(line)["jaw"] for line in lines))
    assert angles[-1] == pytest.approx(10)
    assert len(angles) > 10


def test_window_shows_the_face_before_any_audio_and_then_animates_it():
    def count_dark_mouth_pixels():
        return (screen.capture_image()[140:190, 95:145].sum(2) < 250).sum()

    with (
        Xvfb((240, 240)) as screen,
        start_stream(*RAW_STDIN, "--window", "--size", "240", DISPLAY=screen.display) as process,
    ):
        wait_until(lambda: screen.capture_image()[-20:].any(), "the first frame")
        closed_count = count_dark_mouth_pixels()

        def write_audio_and_check_mouth():
            write_audio(process, SPEECH[4000:8000])
            return count_dark_mouth_pixels() > closed_count + 40

        wait_until(write_audio_and_check_mouth, "the mouth to open")


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("", "one source"),
        ("WAV_PATH --microphone", "one source"),
        ("missing.wav --websocket 0", "cannot read missing.wav"),
        ("WAV_PATH --fields jaw,nose", "unknown field 'nose'"),
        ("WAV_PATH --vmc 99999", "not an address"),
        ("WAV_PATH --page missing", "index.html"),
        ("WAV_PATH --websocket USED_PORT", "cannot listen"),
    ],
)
def test_usage_error_is_one_line(command_line, expected_error, wav_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        substitutions = {"WAV_PATH": wav_path, "USED_PORT": str(listener.getsockname()[1])}
        assert main(["stream", *(substitutions.get(argument, argument) for argument in command_line.split())]) == 1
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    (error_line,) = stderr.splitlines()
    assert expected_error in error_line
