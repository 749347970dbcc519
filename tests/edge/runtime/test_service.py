"""`lipgate edge`, `lipgate doctor` and the examples, as processes with a real broker and gateway."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from lipgate import Voice
from lipgate.cli import main
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.phrases import Phrase, install_phrases
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.brokers import find_free_port
from tests.support.browser import find_chromium
from tests.support.hardware import NullSink, Xvfb
from tests.support.installation import Installation, ServiceProcess
from tests.support.programs import require_program
from tests.support.speech import encode_pcm, encode_wav, load_speech
from tests.support.waiting import wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"
SPEECH = load_speech("going-up")[:12000]
SHORT_SPEECH = SPEECH[:1600]
MAX_SPEECH_ATTEMPTS = 3
LOAD_REASON_CODES = {  # an overloaded test machine can cause these
    ReasonCode.DELAYED,
    ReasonCode.LEASE_EXPIRED,
    ReasonCode.CONNECTION_LOST,
    ReasonCode.OFFLINE,
    ReasonCode.AUDIO_LOST,
}
MAIN_WITHOUT_EXTRAS = """
import sys
sys.modules.update(av=None, pygame=None, sounddevice=None)
import lipgate.cli
sys.exit(lipgate.cli.main())
"""
MAIN_WITH_BLOCKED_SCREEN = """
import time
import lipgate.cli
from lipgate_edge.devices.files import FileScreen
from lipgate_edge.runtime import launcher
launcher.FIRST_FRAME_TIMEOUT_S = 0
FileScreen.show = lambda *_: time.sleep(999)
lipgate.cli.main()
"""
DESCRIBE_CANVAS_SCRIPT = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return [canvas.width, canvas.height, new Set(new Uint32Array(pixels.buffer)).size];
}"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("installation")) as installation:
        yield installation


@pytest.fixture
def short_directory():
    """A temporary directory for Unix sockets, whose paths are limited to about 100 bytes."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def play_speech(installation, samples=SPEECH, **options):
    """Assert that the speech is played. Only an outcome in LOAD_REASON_CODES is retried."""
    outcomes = []
    with Voice(installation.voice_key_path, timeout=60) as voice:
        for _ in range(MAX_SPEECH_ATTEMPTS):
            outcomes.append(voice.say(samples, 16000, "lobby", **options))
            if outcomes[-1] or outcomes[-1].reason_code not in LOAD_REASON_CODES:
                break
    assert outcomes[-1], f"the speech was not played: {outcomes}"


def run_doctor(capsys, *arguments):
    """Return {check name: (ok, detail)}."""
    exit_status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert exit_status == (0 if report["ok"] else 1)
    return {check["check"]: (check["ok"], check["detail"]) for check in report["checks"]}


def create_offline_bundle():
    return Bundle("lobby", "appliance", generate_key(), (f"mqtt://127.0.0.1:{find_free_port()}",))


def test_speech_reaches_a_real_speaker_and_screen_before_and_after_restarts(installation, short_directory, capsys):
    settings = f"""
        speaker = {{ name = "pulse", volume = 0.5 }}
        screen = {{ kind = "fullscreen", rotation = 90 }}
        controller = {{ socket = "{short_directory}/controller.sock" }}
    """
    with NullSink() as sink, Xvfb((320, 240)) as screen, sink.record_audio() as get_recording:
        environment = sink.environment | {
            "DISPLAY": screen.display,
            "SDL_VIDEODRIVER": "x11",
            "SDL_FRAMEBUFFER_ACCELERATION": "0",
        }
        with installation.create_edge_service(settings, environment=environment) as edge:
            edge.wait_for_event("gateway", present=True)
            assert screen.capture_image().std() > 20
            play_speech(installation, caption="Going up")
            expected_event = {"event": "spoke", "source": "assistant", "caption": "Going up", "reason": ""}
            assert edge.wait_for_event("spoke") == expected_event
            expected_peak = pytest.approx(0.5 * np.abs(SPEECH).max(), rel=0.15)
            wait_until(lambda: np.abs(get_recording()).max() == expected_peak, "audio at half volume")

            checks = run_doctor(capsys, "--config", installation.config_path, "--timeout", 60)
            assert list(checks) == ["key", "broker", "gateway", "speaker", "screen", "speed"]
            assert checks["gateway"] == (True, "it answers, and knows this key")
            assert checks["screen"] == (True, "in use by the running appliance")
            assert "at 240x320 and 30 fps" in checks["speed"][1]

            for service in (installation.broker, installation.gateway):
                edge.lines.clear()
                service.stop()
                edge.wait_for_event("gateway", present=False)
                edge.lines.clear()
                service.start()
                edge.wait_for_event("gateway", present=True)
                play_speech(installation, SHORT_SPEECH)
            edge.process.send_signal(signal.SIGTERM)
            assert edge.process.wait(60) == 0


def test_elevator_example_plays_phrases_under_systemd_without_a_gateway(short_directory):
    bundle = create_offline_bundle()
    bundle.save(short_directory / "key")
    phrases = [
        Phrase(f"floor-{floor}", 16000, encode_pcm(np.full(800, floor / 8)), caption=f"Floor {floor}")
        for floor in (1, 2)
    ]
    install_phrases(short_directory / "phrases", phrases, bundle.key, bundle.name)
    config_path = short_directory / "edge.toml"
    config_path.write_text(
        """
        speaker = { kind = "file", file = "speaker.wav" }
        screen = { kind = "file", file = "screen.png", size = [240, 240] }
        controller = { socket = "controller.sock", phrases = "phrases" }
        """
    )
    socket_path = short_directory / "controller.sock"
    environment = {
        "CREDENTIALS_DIRECTORY": str(short_directory),
        "NOTIFY_SOCKET": str(short_directory / "notify"),
        "WATCHDOG_USEC": "600000",
    }
    edge = ServiceProcess(
        "edge", "--config", config_path, environment=environment, python_arguments=("-c", MAIN_WITHOUT_EXTRAS)
    )
    with socket.socket(socket.AF_UNIX) as stale_socket, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        stale_socket.bind(str(socket_path))  # a power cut leaves such a file
        systemd.bind(environment["NOTIFY_SOCKET"])
        systemd.settimeout(60)
        with edge:
            notifications = set()
            while not {"READY=1", "WATCHDOG=1"} <= notifications:
                notifications.update(systemd.recv(999).decode().split("\n"))
            command = [sys.executable, EXAMPLES_DIRECTORY / "elevator.py", socket_path, "2", "1", "13"]
            lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
            assert lines[:2] == ["floor 2: spoke", "floor 1: spoke"]
            assert lines[2].startswith("floor 13: refused no phrase floor-13")
            edge.process.send_signal(signal.SIGINT)
            assert edge.process.wait(60) == 0
    with wave.open(str(short_directory / "speaker.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert samples[samples != 0].tolist() == [8192] * 800 + [4096] * 800
    assert Image.open(short_directory / "screen.png").size == (240, 240)
    written_files = {path.name for path in short_directory.iterdir()} - {"key", "phrases", "edge.toml", "notify"}
    assert written_files == {"speaker.wav", "screen.png"}


def test_speech_plays_while_the_screen_is_blocked(installation):
    settings = 'speaker.kind = "none"\nscreen = {kind = "file", file = "screen.png"}'
    with installation.create_edge_service(settings, python_arguments=("-c", MAIN_WITH_BLOCKED_SCREEN)) as edge:
        edge.wait_for_event("gateway", present=True)
        play_speech(installation, SHORT_SPEECH)


def test_kiosk_page_shows_the_face_and_plays_the_audio(installation, capsys):
    settings = f"""
        speaker.kind = "browser"
        screen = {{ kind = "browser", size = [320, 240] }}
        kiosk.listen = "127.0.0.1:{find_free_port()}"
    """
    with installation.create_edge_service(settings) as edge, sync_playwright() as playwright:
        main(["edge", "--config", str(installation.config_path), "--kiosk-url"])
        url = capsys.readouterr().out.strip()
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=["--autoplay-policy=no-user-gesture-required"]
        )
        page = browser.new_page()
        page_errors = []
        page.on("pageerror", lambda error: page_errors.append(error))
        edge.wait_for_event("gateway", present=True)
        assert page.request.get(url.partition("?")[0] + "face/stream").status == 401
        page.goto(url, timeout=120_000)
        wait_until(
            lambda: page.evaluate("window.face?.frameCount && face.audible && face.hasAudio"), "the page to connect"
        )
        play_speech(installation)
        wait_until(lambda: page.evaluate("face.playedSeconds > 0.5 && face.frameCount > 5"), "the page to play")
        width, height, colour_count = page.eval_on_selector("canvas", DESCRIBE_CANVAS_SCRIPT)
        assert (width, height) == (320, 240)
        assert colour_count > 500
        assert page_errors == []


def test_assistant_and_washing_machine_examples_speak(installation):
    require_program("espeak-ng")
    question = np.concatenate([np.zeros(3200), SPEECH, np.zeros(16000)])
    (installation.path / "microphone.wav").write_bytes(encode_wav(np.tile(question, 40)))
    settings = """
        speaker.kind = "none"
        screen.kind = "none"
        conversation = { voice = "assistant", file = "microphone.wav" }
    """

    def run_example_until_caption(caption, script_name, *arguments):
        def has_caption():
            return any(caption in line.get("caption", "") for line in list(edge.lines))

        command = [sys.executable, EXAMPLES_DIRECTORY / script_name, installation.voice_key_path, *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                edge.wait_until(has_caption, f"the caption {caption!r}")
            finally:
                process.send_signal(signal.SIGINT)

    with installation.create_edge_service(settings) as edge:
        run_example_until_caption("It is ", "assistant.py")
        run_example_until_caption("Washing.", "washing_machine.py", "lobby", "--minute", "0")
        assert edge.wait_for_event("heard") == {"event": "heard", "voice": "assistant"}


def test_doctor_reports_a_fix_for_each_fault(installation, tmp_path, monkeypatch, capsys):
    Bundle("lobby", "appliance", generate_key(), (installation.broker.url,)).save(tmp_path / "unenrolled.key")
    (tmp_path / "unenrolled.key").chmod(0o644)
    install_phrases(tmp_path / "phrases", [Phrase("up", 16000, b"ab")], generate_key(), "lobby")
    (tmp_path / "silence.wav").write_bytes(encode_wav(np.zeros(10)))
    (tmp_path / "invalid.png").write_text("not an image")
    (tmp_path / "edge.toml").write_text(
        """
        key = "unenrolled.key"
        speaker.name = "nonexistent"
        avatar.theme = "nonexistent"
        controller.phrases = "phrases"
        conversation = { voice = "assistant", file = "silence.wav" }
        camera = { kind = "file", file = "invalid.png" }
        """
    )
    monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
    monkeypatch.delenv("DISPLAY", raising=False)
    checks = run_doctor(capsys, "--config", tmp_path / "edge.toml", "--timeout", 0.6)
    assert [name for name, (ok, _) in checks.items() if ok] in (["broker"], [])  # connecting may take over 0.6 s
    expected_details = {
        "key": "chmod 600",
        "screen": "no display",
        "phrases": "again",
        "speed": "no avatar 'nonexistent'",
    }
    for name, expected_detail in expected_details.items():
        assert expected_detail in checks[name][1]
    assert {"speaker", "microphone", "camera"} < set(checks)


def test_start_up_error_is_one_line(installation):
    for arguments, expected_error in [
        ([], "no key: pass --key FILE"),
        (["--key", installation.voice_key_path], "kind appliance"),
        (["--key", installation.appliance_key_path, "--screen", "browser", "--avatar", "other"], "no avatar 'other'"),
    ]:
        result = subprocess.run([sys.executable, "-m", "lipgate", "edge", *arguments], capture_output=True, text=True)
        assert result.returncode == 1
        (error_line,) = result.stderr.splitlines()
        assert expected_error in error_line


def test_doctor_runs_its_checks_as_the_service_user(short_directory):
    create_offline_bundle().save(short_directory / "key")
    short_directory.chmod(0o755)
    (short_directory / "phrases").mkdir(0o700)
    config_path = short_directory / "edge.toml"
    config_path.write_text('key = "key"\nspeaker.kind = "none"\nscreen.kind = "none"\ncontroller.phrases = "phrases"')
    is_root = os.geteuid() == 0
    options = ["--config", config_path, "--timeout", "0.1", "--user", "nobody" if is_root else "root"]
    result = subprocess.run([sys.executable, "-m", "lipgate", "doctor", *options], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout.startswith("ok   key")
    if is_root:
        assert "FAIL phrases    this user may not read" in result.stdout
    else:
        assert "--user needs root" in result.stderr
