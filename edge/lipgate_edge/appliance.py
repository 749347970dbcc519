"""The appliance: its state machine, connected to the broker and the devices. `lipgate edge` runs it as a service."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lipgate_edge.avatar import AvatarState
from lipgate_edge.devices import Camera, Device, Microphone, Speaker
from lipgate_edge.face import Face
from lipgate_edge.playback import Player
from lipgate_edge.playback.lip_animator import LipAnimator
from lipgate_edge.runtime.display_state import DisplayState
from lipgate_edge.runtime.events import ControllerEvent, EventListener
from lipgate_edge.runtime.state_machine import ApplianceStateMachine
from lipgate_edge.runtime.vad import VoiceActivityDetector
from lipgate_errors import InputError
from lipgate_link.keys import Bundle, validate_name
from lipgate_link.phrases import load_phrase
from lipgate_link.protocol.messages import AttributeValue
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_link.transports.mqtt import DeviceMqttTransport
from lipgate_service.logging_setup import LogThrottle

if TYPE_CHECKING:
    from lipgate_edge.perception.loop import PerceptionLoop

log = logging.getLogger(__name__)

ACTIVE_POLL_INTERVAL_S = 0.05  # while speech is pending
IDLE_POLL_INTERVAL_S = 0.25
HEALTH_INTERVAL_S = 10.0
THREAD_JOIN_TIMEOUT_S = 2.0


class Appliance:
    """A context manager that runs on its own threads, and closes its devices on exit.

    `on_event` receives each event as a dict, and `on_heartbeat` is called at each iteration of the poll loop. Both run
    on that loop's thread, and must not block. `conversation` is a microphone, and the name of the one voice service
    that receives its audio. If a thread fails, the appliance stops and `failure` is the exception.
    """

    def __init__(
        self,
        bundle: Bundle,
        speaker: Speaker,
        face: Face | None = None,
        *,
        volume: float = 1.0,
        phrases_directory: Path | None = None,
        conversation: tuple[Microphone, str] | None = None,
        camera: Camera | None = None,
        perception: PerceptionLoop | None = None,
        lip_animator: LipAnimator | None = None,
        on_event: EventListener = lambda _: None,
        on_heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self.bundle = bundle
        self.face = face
        self.camera = camera
        self.on_event = on_event
        self.player = Player(volume)
        self.failure: Exception | None = None
        self._speaker = speaker
        self._phrases_directory = phrases_directory
        self._conversation = conversation
        self._perception = perception
        self._lip_animator = lip_animator
        self._on_heartbeat = on_heartbeat

        self._devices: dict[str, Device] = {"speaker": speaker}
        if conversation:
            microphone, voice_name = conversation
            validate_name(voice_name, "the voice service")
            self._devices["microphone"] = microphone
        if camera:
            self._devices["camera"] = camera

        self._state_machine = ApplianceStateMachine(bundle, self.player)
        self._transport = DeviceMqttTransport(bundle, self._handle_packet, self._handle_connection_change)
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._speech_pending = threading.Event()
        self._threads: list[threading.Thread] = []
        self._log_throttle = LogThrottle()
        self._start_time = self.player.clock()
        self._next_health_time = self._start_time

    def __enter__(self) -> Self:
        if face := self.face:
            self.attach_face(face)
            self._start_thread("face", lambda: face.run(self._stop_event))
        self._speaker.start(self.player.pull_samples)
        self._transport.start()
        self._start_thread("appliance", self._run_poll_loop)
        if conversation := self._conversation:
            self._start_thread("microphone", lambda: self._run_microphone_loop(*conversation))
        if (perception := self._perception) and (camera := self.camera):
            self._start_thread(
                "perception", lambda: perception.run(camera, self._stop_event, self._handle_perception_event)
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for device in self._devices.values():
            device.close()
        for thread in self._threads:
            thread.join(THREAD_JOIN_TIMEOUT_S)
        for speech in self.player.pending_streams:
            self.player.cut_stream(speech.id, "the appliance stopped", ReasonCode.APPLIANCE_STOPPED)
        self._dispatch_events()
        with self._lock_state_machine() as state_machine:
            state_machine.endpoint.close_session()
        self._transport.close()

    @property
    def is_connected(self) -> bool:
        """Whether the gateway is responding."""
        return self._state_machine.endpoint.is_connected

    @property
    def frame_count(self) -> int:
        return self.face.frame_count if self.face else 0

    def attach_face(self, face: Face) -> None:
        """Supply the display state of `face`. The caller runs its loop: on macOS a window needs the main thread."""
        self._lip_animator = self._lip_animator or LipAnimator()
        self.face = face
        face.get_display_state = self._get_display_state
        face.speech_pending = self._speech_pending

    def play_phrase(self, name: str) -> int:
        """Queue an installed phrase, with or without the gateway, and return the `id` that its events will carry.

        Raises a LipgateError if the phrase is missing or cannot be decrypted.
        """
        if self._phrases_directory is None:
            raise InputError("no phrases are installed: set `phrases` under [controller] to their directory")
        phrase = load_phrase(self._phrases_directory, name, self.bundle.key, self.bundle.name)
        with self._lock_state_machine() as state_machine:
            return state_machine.play_phrase(phrase)

    def cancel_phrase(self, id_or_name: int | str) -> int:
        """Cut the pending phrases that have this id or name, and return their number."""
        with self._lock_state_machine() as state_machine:
            return state_machine.cancel_phrase(id_or_name)

    def set_face_state(self, state: AvatarState, expression: str = "") -> None:
        with self._lock_state_machine() as state_machine:
            state_machine.display.request_state(state, expression, self.player.clock())

    def get_health(self) -> dict[str, AttributeValue]:
        """Return the status for the controller and the gateway. Each device's value is "ok" or its error message."""
        devices = {**self._devices, "screen": self.face.screen} if self.face else self._devices
        event_counts = self._state_machine.event_counts
        return {
            **{name: device.problem or "ok" for name, device in devices.items()},
            "broker": "ok" if self._transport.connected.is_set() else self._transport.error_message,
            "gateway": self.is_connected,
            "uptime": round(self.player.clock() - self._start_time),
            "volume": self.player.volume,
            "size": "{}x{}".format(*self.face.size) if self.face else None,
            "frames": self.frame_count,
            "late_frames": self.face.late_frame_count if self.face else 0,
            **{name: event_counts[name] for name in ("spoke", "refused", "cut")},
        }

    @contextmanager
    def _lock_state_machine(self) -> Generator[ApplianceStateMachine]:
        """Grant exclusive access to the state machine, and then send the packets that it has queued."""
        with self._lock:
            yield self._state_machine
            for packet in self._state_machine.endpoint.outgoing():
                self._transport.send(packet)
            has_speech = bool(self.player.pending_streams)
            if has_speech and not self._speech_pending.is_set():
                self._speech_pending.set()
            elif not has_speech and self._speech_pending.is_set():
                self._speech_pending.clear()

    def _start_thread(self, name: str, target: Callable[[], object]) -> None:
        def run_target() -> None:
            try:
                target()
            except Exception as error:
                log.exception("the %s thread failed", name)
                self.player.volume = 0.0  # the poll loop stops, so it can no longer cut a stream
                self.failure = error
                self._stop_event.set()

        thread = threading.Thread(target=run_target, name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _handle_packet(self, packet: bytes) -> None:
        with self._lock_state_machine() as state_machine:
            state_machine.receive_packet(packet)

    def _handle_connection_change(self, _is_connected: bool) -> None:
        with self._lock_state_machine() as state_machine:
            state_machine.endpoint.handle_connect(self.player.clock())

    def _handle_perception_event(self, event: ControllerEvent) -> None:
        with self._lock_state_machine() as state_machine:
            state_machine.report_perception_event(event)

    def _run_poll_loop(self) -> None:
        while not self._stop_event.is_set():
            self._dispatch_events()
            self._on_heartbeat()
            if self._speech_pending.wait(IDLE_POLL_INTERVAL_S):
                time.sleep(ACTIVE_POLL_INTERVAL_S)

    def _run_microphone_loop(self, microphone: Microphone, voice_name: str) -> None:
        detector = VoiceActivityDetector(microphone.rate)
        for samples in microphone.chunks():
            with self._lock_state_machine() as state_machine:
                chunks = state_machine.process_microphone_audio(samples, detector, voice_name)
            if self._perception:
                self._perception.push_audio(chunks, detector.sample_rate)

    def _dispatch_events(self) -> None:
        """Poll the state machine, send the health report if it is due, and pass the events to `on_event`."""
        with self._lock_state_machine() as state_machine:
            state_machine.speaker_error = self._speaker.problem
            events = state_machine.poll_events()
            now = self.player.clock()
            if not self.is_connected:
                self._next_health_time = 0.0  # the first report follows the connection immediately
            elif now >= self._next_health_time:
                self._next_health_time = now + HEALTH_INTERVAL_S
                state_machine.endpoint.send_health(self.get_health())
        for event in events:
            self._log_event(event)
            self.on_event(event)

    def _log_event(self, event: ControllerEvent) -> None:
        name = str(event["event"])
        if name == "gateway":
            log.info("the gateway is %s", "connected" if event["present"] else "disconnected")
        elif name in ("refused", "cut") and self._log_throttle.should_log(name):
            log.info("%s speech from %s: %s", name, event["source"] or "an unknown sender", event["reason"])

    def _get_display_state(self, ahead_s: float) -> DisplayState:
        position = self.player.get_position(ahead_s)
        with self._lock:
            display_state = self._state_machine.display.get_display_state(position, self.player.clock())
        if self._perception:
            perceived = self._perception.state
            expression = display_state.expression
            if expression == "neutral" and perceived.expression:  # a requested expression takes precedence
                expression = perceived.expression
            display_state = display_state._replace(gaze_target=perceived.gaze_target, expression=expression)
        if position is None:
            return display_state
        speech_motion = self._lip_animator.get_motion(position) if self._lip_animator else None
        return display_state._replace(speech_motion=speech_motion, can_render_ahead=position.can_render_ahead)
