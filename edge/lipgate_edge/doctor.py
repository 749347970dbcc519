"""Diagnostics for an appliance or a node. They do not disturb a running service."""

import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lipgate_edge.devices import AUDIO_BLOCK_S
from lipgate_edge.devices.display import DEFAULT_SCREEN_SIZE
from lipgate_edge.devices.files import FileScreen
from lipgate_edge.playback import Player, SpeechStream
from lipgate_edge.runtime.device_factory import DeviceFactory
from lipgate_edge.runtime.display_state import DisplayState
from lipgate_errors import InputError, LipgateError, ResourceError
from lipgate_link.endpoints.channel import DeviceChannel
from lipgate_link.keys import Bundle
from lipgate_link.phrases import list_phrase_names, load_phrase
from lipgate_link.protocol.errors import PacketError
from lipgate_link.protocol.header import PacketKind, parse_header
from lipgate_link.transports.mqtt import DeviceMqttTransport
from lipgate_models.array_types import FloatArray
from lipgate_models.rig import make_pose

OTHER_USERS_MODE_MASK = 0o007
MAX_CPU_FRACTION = 0.7  # of one core, for lip sync and rendering
SPEAKER_TEST_DURATION_S = 0.3
MICROPHONE_TEST_DURATION_S = 0.5
SPEED_TEST_DURATION_S = 2.0
SPEED_TEST_INPUT_RATE_HZ = 16000
SPEED_TEST_OUTPUT_RATE_HZ = 48000
SAWTOOTH_CYCLE = np.linspace(-0.25, 0.25, 128, dtype=np.float32)


class CheckResult(NamedTuple):
    """The fields are those of `lipgate doctor --json`."""

    check: str
    ok: bool
    detail: str


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    """Run `check`, which returns a description or raises a fault that the user can fix."""
    try:
        return CheckResult(name, True, check())
    except (LipgateError, OSError) as error:
        return CheckResult(name, False, str(error))


def check_key(path: Path) -> str:
    try:
        bundle = Bundle.load(path)
    except PermissionError:
        raise PermissionError(f"this user may not read {path}: run it with sudo") from None
    if path.stat().st_mode & OTHER_USERS_MODE_MASK:
        raise PermissionError(f"every user can read {path}: chmod 600 {path}")
    return f"{bundle.name}, enrolled as kind {bundle.kind}"


def check_link(bundle: Bundle, timeout: float) -> Iterator[CheckResult]:
    """Check the broker and then the gateway, waiting up to `timeout` seconds for each."""
    packets: queue.Queue[bytes] = queue.Queue()
    with closing(DeviceMqttTransport(bundle, packets.put)) as transport:
        transport.start()
        if not transport.connected.wait(timeout):
            yield CheckResult("broker", False, transport.error_message)
            return
        yield CheckResult("broker", True, str(transport.broker_url))
        yield run_check("gateway", lambda: _check_handshake(bundle, transport, packets, timeout))


def _check_handshake(
    bundle: Bundle, transport: DeviceMqttTransport, packets: queue.Queue[bytes], timeout: float
) -> str:
    """Stop at the gateway's signed welcome, since joining would end the session of the device that uses this key."""
    channel = DeviceChannel(bundle)
    deadline = time.monotonic() + timeout
    while (now := time.monotonic()) < deadline:
        channel.poll(now)
        for packet in channel.outgoing():
            if parse_header(packet).kind == PacketKind.JOIN:
                return "it answers, and knows this key"
            transport.send(packet)
        with suppress(queue.Empty, PacketError):
            channel.receive(packets.get(timeout=0.1), now)
    raise TimeoutError(f"no answer; check that the gateway runs, and that this is {bundle.name}'s current key")


def _check_phrases(directory: Path, bundle: Bundle) -> str:
    if not directory.is_dir():
        raise FileNotFoundError(f"there is no directory {directory}; `lipgate phrases` creates it")
    if not os.access(directory, os.R_OK | os.X_OK):
        raise PermissionError(f"this user may not read {directory}: chmod 755 {directory}")
    names = list_phrase_names(directory)
    for name in names:
        load_phrase(directory, name, bundle.key, bundle.name)
    return f"{len(names)} installed"


class Diagnostics:
    """Checks the appliance's devices. A running appliance holds them open, so its status is queried instead."""

    def __init__(self, factory: DeviceFactory, bundle: Bundle | None, timeout: float) -> None:
        self._factory = factory
        self._settings = factory.settings
        self._bundle = bundle
        self._timeout = timeout
        self._screen_size = self._settings.screen.size or DEFAULT_SCREEN_SIZE

    def run_checks(self) -> Iterator[CheckResult]:
        settings = self._settings
        status = self._query_status()
        device_checks = {
            "speaker": (settings.speaker.kind == "device", self._check_speaker),
            "screen": (settings.screen.kind not in ("none", "browser", "file"), self._check_screen),
            "microphone": (settings.conversation is not None, self._check_microphone),
            "camera": (settings.camera is not None, self._check_camera),
        }
        for name, (is_configured, check) in device_checks.items():
            if name in status:
                is_working = status[name] == "ok"
                yield CheckResult(name, is_working, "in use by the running appliance" if is_working else status[name])
            elif is_configured:
                yield run_check(name, check)
        if status.get("size"):
            width, height = map(int, status["size"].split("x"))
            self._screen_size = (width, height)
        if settings.controller.phrases and self._bundle:
            yield run_check("phrases", partial(_check_phrases, settings.controller.phrases, self._bundle))
        if settings.screen.kind != "none":
            yield run_check("speed", self._check_speed)

    def _query_status(self) -> dict[str, Any]:
        """Return the running appliance's status, or {} if none answers."""
        if path := self._settings.controller.socket:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(self._timeout)
                connection.connect(str(path))
                connection.sendall(b'{"status": true}\n')
                return next((reply for reply in map(json.loads, connection.makefile("rb")) if "ok" in reply), {})
        return {}

    def _check_speaker(self) -> str:
        is_finished = threading.Event()
        descriptions = []

        def pull_silence(sample_count: int, sample_rate: int, latency_s: float, is_audible: bool) -> FloatArray:
            descriptions.append(f"{sample_rate} Hz, {latency_s * 1000:.0f} ms to the speaker" if is_audible else "")
            if len(descriptions) > SPEAKER_TEST_DURATION_S / AUDIO_BLOCK_S:
                is_finished.set()
            return np.zeros(sample_count, np.float32)

        with closing(self._factory.create_speaker()) as speaker:
            speaker.start(pull_silence)
            if not is_finished.wait(self._timeout) or not descriptions[-1] or speaker.problem:
                raise ResourceError(speaker.problem or "it requests no audio")
        return descriptions[-1]

    def _check_screen(self) -> str:
        screen = self._factory.create_screen()
        assert screen
        with closing(screen):
            self._screen_size = screen.size
            width, height = self._screen_size
            screen.show(np.zeros((height, width, 3), np.uint8))
            if screen.problem:
                raise ResourceError(screen.problem)
        return f"{width}x{height}"

    def _check_microphone(self) -> str:
        conversation = self._factory.create_conversation()
        assert conversation
        microphone, _ = conversation
        chunks = []
        timeout_timer = threading.Timer(self._timeout, microphone.close)
        timeout_timer.start()
        for chunk in microphone.chunks():
            chunks.append(chunk)
            if sum(map(len, chunks)) > MICROPHONE_TEST_DURATION_S * microphone.rate:
                microphone.close()
        timeout_timer.cancel()
        if not chunks:
            raise ResourceError(microphone.problem or "it delivers no audio")
        if not (rms_level := float(np.concatenate(chunks).std())):
            raise ResourceError("it delivers only zeros; unmute it with `alsamixer`")
        return f"input level {20 * np.log10(rms_level):.0f} dBFS"

    def _check_camera(self) -> str:
        camera = self._factory.create_camera()
        assert camera
        with closing(camera):
            if (frame := camera.capture(self._timeout)) is None:
                raise ResourceError(camera.problem or "the camera sends no frames")
        return f"{frame.shape[1]}x{frame.shape[0]}"

    def _check_speed(self) -> str:
        """Run the model on a sawtooth wave, and render a mouth that moves in every frame."""
        now = 0.0
        fps = self._settings.screen.fps
        player = Player(clock=lambda: now)
        lip_animator = self._factory.create_lip_animator()
        face = self._factory.create_face(FileScreen(None, self._screen_size))
        samples = np.resize(SAWTOOTH_CYCLE, round(SPEED_TEST_INPUT_RATE_HZ * (SPEED_TEST_DURATION_S + 1)))
        player.play_recording(SpeechStream("speed test", SPEED_TEST_INPUT_RATE_HZ), samples)

        def get_display_state(ahead_s: float) -> DisplayState:
            opening = 0.4 + 0.3 * np.sin(25 * now)
            motion = lip_animator.get_motion(player.get_position(ahead_s)) + make_pose(jaw=opening, gap=opening)
            return DisplayState(motion, "speaking", caption="Third floor.", disconnected=False)

        face.get_display_state = get_display_state
        face.draw_frame(now)
        start_cpu_time = time.process_time()
        while now < SPEED_TEST_DURATION_S:
            player.pull_samples(round(SPEED_TEST_OUTPUT_RATE_HZ / fps), SPEED_TEST_OUTPUT_RATE_HZ)
            face.draw_frame(now)
            now += 1 / fps
        cpu_fraction = (time.process_time() - start_cpu_time) / now
        width, height = self._screen_size
        detail = f"speech at {width}x{height} and {fps:g} fps takes {cpu_fraction:.0%} of a core"
        if cpu_fraction > MAX_CPU_FRACTION:
            raise InputError(f"{detail}; lower `size` or `fps` under [screen]")
        return detail
