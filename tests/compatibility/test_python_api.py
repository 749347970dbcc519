"""Every Python import, member and keyword that the user documentation shows."""

import inspect
import pkgutil
from annotationlib import Format
from typing import get_args, get_protocol_members, get_type_hints

import numpy as np
import pytest

from lipgate import Frame, LipSync, Voice
from lipgate_edge.avatar import Life, Overlay, load_avatar
from lipgate_link import watcher
from lipgate_models import rig
from lipgate_models.media import open_audio, read_audio, video_frames
from lipgate_models.tracker import FaceTracker
from tests.compatibility.snapshot import FIXTURES_DIRECTORY, assert_matches_snapshot, to_key_set

VIDEO_PATH = FIXTURES_DIRECTORY / "word.mp4"

# Each callable, with the documented call: the number of positional arguments, and the keywords.
DOCUMENTED_CALLS = [
    ("lipgate:LipSync", 0, "sample_rate engine runtime model"),
    ("lipgate:LipSync.push", 1, "samples"),
    ("lipgate:LipSync.flush", 1, ""),
    ("lipgate:LipSync.reset", 1, ""),
    ("lipgate:LipSync.push_motion", 2, ""),
    ("lipgate:LipSync.flush_motion", 1, ""),
    ("lipgate:Voice", 0, "key timeout"),
    ("lipgate:Voice.__enter__", 1, ""),
    ("lipgate:Voice.say", 2, "rate to priority caption expression expiry"),
    ("lipgate:Voice.say", 3, "to"),
    ("lipgate:Voice.start", 1, "rate to priority caption expression expiry"),
    ("lipgate:Voice.show", 1, "state to"),
    ("lipgate:Voice.listen", 1, "timeout"),
    ("lipgate_models.media:read_audio", 1, "resample"),
    ("lipgate_models.media:open_audio", 1, "rate"),
    ("lipgate_models.media:video_frames", 1, ""),
    ("lipgate_models.tracker:FaceTracker", 0, "landmarker"),
    ("lipgate_edge.appliance:Appliance", 0, "bundle speaker face on_event"),
    ("lipgate_edge.appliance:Appliance", 3, "on_event"),
    ("lipgate_edge.appliance:Appliance.__enter__", 1, ""),
    ("lipgate_edge.face:Face", 0, "screen avatar"),
    ("lipgate_edge.face:Face", 2, ""),
    ("lipgate_edge.devices.display:Display", 0, ""),
    ("lipgate_edge.devices.portaudio:PortAudioSpeaker", 0, ""),
    ("lipgate_edge.devices.browser:Browser", 0, ""),
    ("lipgate_edge.devices.files:FileSpeaker", 1, ""),
    ("lipgate_edge.devices.files:FileMicrophone", 1, ""),
    ("lipgate_edge.devices.files:FileScreen", 1, ""),
    ("lipgate_link.keys:Bundle.load", 1, ""),
    ("lipgate_link.node:Node", 2, ""),
    ("lipgate_link.node:Node.receive", 3, ""),
    ("lipgate_link.node:Node.overhear", 3, ""),
    ("lipgate_link.node:Node.read", 3, ""),
    ("lipgate_link.node:Node.poll", 2, ""),
    ("lipgate_link.node:Node.outgoing", 1, ""),
    ("lipgate_link.watcher:Watcher", 1, ""),
    ("lipgate_link.watcher:Watcher.hear", 5, ""),
    ("lipgate_link.watcher:Watcher.read", 4, ""),
    ("lipgate_link.watcher:Watcher.handed", 4, ""),
    ("lipgate_link.watcher:Watcher.passed", 3, ""),
    ("lipgate_link.watcher:Watcher.close_round", 1, ""),
    ("lipgate_gateway.setup:create", 1, ""),
    ("lipgate_gateway.daemon:Daemon", 1, ""),
    ("lipgate_gateway.daemon:Daemon.call", 2, "devices"),
    ("lipgate_gateway.folder:Folder", 1, ""),
    ("lipgate_sim.live:LiveFleet", 0, ""),
    ("lipgate_sim.live:LiveFleet.capture", 2, ""),
    ("lipgate_sim.live:LiveFleet.recover", 2, ""),
    ("lipgate_sim.live:LiveFleet.say", 5, ""),
]
DEVICE_PROTOCOLS = {
    "Speaker": {"problem", "close", "start"},
    "Microphone": {"problem", "close", "rate", "chunks"},
    "Screen": {"problem", "close", "size", "show"},
    "Camera": {"problem", "close", "capture"},
}


@pytest.mark.parametrize(("qualified_name", "positional_count", "keywords"), DOCUMENTED_CALLS)
def test_documented_call_binds(qualified_name, positional_count, keywords):
    signature = inspect.signature(pkgutil.resolve_name(qualified_name), annotation_format=Format.FORWARDREF)
    signature.bind(*[None] * positional_count, **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize("name", DEVICE_PROTOCOLS)
def test_device_protocol_requires_exactly_its_documented_members(name):
    assert get_protocol_members(pkgutil.resolve_name(f"lipgate_edge.devices:{name}")) == DEVICE_PROTOCOLS[name]


def test_listen_yields_utterances_with_documented_fields():
    [utterance_type] = get_args(get_type_hints(Voice.listen)["return"])
    assert {"appliance", "samples", "rate"} <= {*get_type_hints(utterance_type), *dir(utterance_type)}


def test_watcher_finding_bits():
    names = ["READING", "POWER", "RATE", "IDLE", "DROP", "NEW", "ECHO"]
    assert [getattr(watcher, name) for name in names] == [1, 2, 4, 8, 16, 32, 64]


def test_frame_attributes_and_rig_channels():
    frame = LipSync(sample_rate=16000).push(np.zeros(3200, np.int16))[0]
    assert isinstance(frame, Frame)
    assert (frame.t, frame.landmarks.shape, frame.motion.shape) == (0, (68, 2), (19,))
    assert 0 <= frame.jaw <= 1
    names = {view: to_key_set(getattr(frame, view)) for view in ("visemes", "blendshapes", "faps")}
    assert_matches_snapshot("frame", names | {"channels": {channel.name: channel.value for channel in rig.Channel}})


def test_media_readers():
    samples, sample_rate = read_audio(VIDEO_PATH, resample=8000)
    assert (samples.ndim, sample_rate) == (1, 8000)
    with open_audio(VIDEO_PATH) as audio:
        assert audio.rate == 16000
        assert len(next(iter(audio)))


def test_tracked_face_members():
    _, image = next(iter(video_frames(VIDEO_PATH)))
    tracker = FaceTracker()
    face = tracker.track(image)
    assert (face.mesh.shape, face.points.shape, len(face.pose)) == ((468, 3), (68, 2), 3)
    assert face.mouth(image, (64, 48)).shape[:2] == (48, 64)
    assert len(tracker.find(image)) == 1


def test_avatar_example():
    overlay = Overlay(load_avatar("theo", (320, 240)))
    motion = Life().move(0.0, np.zeros(19, np.float32), state="speaking", expression="happy")
    assert overlay.render(motion, caption="Going up.", elapsed=0.0).shape == (240, 320, 3)
    assert len(overlay.changed) == 4
