"""Subprocess tasks of commands.py: generate the inputs, run a site, or time one Python call.

Usage: commands_calls.py TASK INTEGER. All files are in the current directory.
"""

import asyncio
import json
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import permutations
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from lipgate import LipSync, Voice
from lipgate_models import media

SAMPLE_RATE_HZ = 22050
FRAMES_PER_SECOND = 50
TRACE_NODE_COUNT = 25
TRACE_OBSERVERS_PER_NODE = 10
VOICE_KEY_PATH = "site/keys/announcer.key"
EDGE_TOML = """
key = "site/keys/panel.key"
speaker.kind = "none"
screen.kind = "browser"  # frames are rendered even though no page is connected
kiosk.listen = "127.0.0.1:0"
"""


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def generate_speech_wav(duration_s, rng):
    """Return a WAV file of random half-second segments of the demo's speech, each resampled to a random speed."""
    from tests.support.speech import encode_wav, load_speech

    source = load_speech("notice", SAMPLE_RATE_HZ)
    segment_starts = rng.uniform(0, len(source) - SAMPLE_RATE_HZ, 2 * duration_s)
    speeds = rng.uniform(0.8, 1.25, (len(segment_starts), 1))
    positions = segment_starts[:, None] + speeds * np.arange(SAMPLE_RATE_HZ // 2)
    samples = np.interp(positions.ravel(), np.arange(len(source)), source)
    return encode_wav(samples.astype(np.float32), SAMPLE_RATE_HZ)


def generate_link_csv(minute_count, rng):
    links = [
        (sender, observer, rng.uniform(-85, -55))
        for sender, observer in permutations(range(TRACE_NODE_COUNT), 2)
        if (sender - observer) % TRACE_NODE_COUNT <= TRACE_OBSERVERS_PER_NODE
    ]
    rows = ["t,observer,sender,rssi_dbm\n"]
    for minute in range(minute_count):
        for (sender, observer, rssi_dbm), noise_db in zip(links, rng.normal(0, 1, len(links)), strict=True):
            timestamp = datetime(2026, 3, 1) + timedelta(minutes=minute, seconds=sender)
            rows.append(f"{timestamp},n{observer},n{sender},{rssi_dbm + noise_db:.0f}\n")
    return "".join(rows)


def generate_inputs(seed):
    from animate import write_speech_file

    from lipgate.cli import main
    from tests.support.faces import make_head_image
    from tests.support.programs import compile_lipgate

    compile_lipgate()
    rng = np.random.default_rng(seed)
    for duration_s in (1, 2, 10, 20, 60, 100, 600):
        write_file(f"speech-{duration_s}.wav", generate_speech_wav(duration_s, rng))
    for duration_s in (60, 600):
        write_speech_file(Path(f"speech-{duration_s}.mp3"), duration_s, SAMPLE_RATE_HZ, "libmp3lame")
    make_head_image(320).save("face.jpg")
    for duration_s in (1, 2, 20):
        assert (
            main(f"animate speech-{duration_s}.wav --avatar face.jpg --size 320 -o face-{duration_s}.mp4".split()) == 0
        )
    for scale in (1, 10):
        for index in range(10 * scale):
            write_file(f"clips-{10 * scale}/label{index % 2}/{index}.wav", generate_speech_wav(2, rng))
        for index in range(4 * scale):
            write_file(f"words-{4 * scale}/word{index % 2}/{index}.mp4", Path("face-1.mp4").read_bytes())
        write_file(f"readings-{20 * scale}.jsonl", '{"temperature": 21.5}\n' * 20 * scale)
        rows = (f"n{index};Room {index // 4};{index % 50 * 6};{index // 50 * 6}\n" for index in range(200 * scale))
        write_file(f"fleet-{200 * scale}.csv", "name;room;x;y\n" + "".join(rows))
        write_file(f"links-{20_000 * scale}.csv", generate_link_csv(80 * scale, rng))
    write_file("edge.toml", EDGE_TOML)


def run_site(_size):
    """Run Mosquitto and a gateway until SIGTERM."""
    from lipgate_gateway import setup
    from lipgate_gateway.api.control_socket import call_operation
    from tests.support.brokers import MosquittoBroker
    from tests.support.installation import ServiceProcess

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with MosquittoBroker() as broker:
        directory = setup.create("site", brokers=[broker.url], web="127.0.0.1:0")
        devices = [{"name": name, "kind": "appliance"} for name in ("panel", "spare")]
        devices += [{"name": "announcer", "kind": "voice", "grants": {"panel": "normal"}}, {"name": "sensor"}]
        call_operation(directory, "enrol", devices=devices)
        with ServiceProcess("gateway", "--dir", "site") as gateway:
            gateway.wait_until(lambda: gateway.lines, "the gateway to start")
            print("ready", flush=True)
            signal.pause()


@contextmanager
def print_elapsed_time():
    """Print the block's CPU and wall time in seconds, as a JSON list."""
    cpu_start = time.process_time()
    wall_start = time.monotonic()
    yield
    print(json.dumps([time.process_time() - cpu_start, time.monotonic() - wall_start]))


def read_samples(duration_s):
    samples, _ = media.read_audio(f"speech-{duration_s}.wav")
    return samples


def compute_frames(frame_count):
    samples = read_samples(600 if frame_count > 1000 else 60)
    sample_count = (frame_count + 10) * SAMPLE_RATE_HZ // FRAMES_PER_SECOND  # the extra frames cover the lookahead
    return LipSync(SAMPLE_RATE_HZ).push(samples[:sample_count])[:frame_count]


def time_push(duration_s):
    lip_sync = LipSync(SAMPLE_RATE_HZ)
    chunks = read_samples(duration_s).reshape(-1, SAMPLE_RATE_HZ // FRAMES_PER_SECOND)
    with print_elapsed_time():
        for chunk in chunks:
            lip_sync.push(chunk)
        lip_sync.flush()


def time_push_motion(duration_s):
    lip_sync = LipSync(SAMPLE_RATE_HZ)
    samples = read_samples(duration_s)
    with print_elapsed_time():
        lip_sync.push_motion(samples)


def time_frame_attribute(attribute, frame_count):
    frames = compute_frames(frame_count)
    with print_elapsed_time():
        for frame in frames:
            getattr(frame, attribute)


def time_read_audio(duration_s):
    with print_elapsed_time():
        media.read_audio(f"speech-{duration_s}.mp3", resample=16000)


def time_open_audio(duration_s):
    with print_elapsed_time(), media.open_audio(f"speech-{duration_s}.wav") as audio:
        assert sum(map(len, audio)) == duration_s * SAMPLE_RATE_HZ


def time_video_frames(duration_s):
    with print_elapsed_time():
        assert sum(1 for _ in media.video_frames(f"face-{duration_s}.mp4")) >= 30 * duration_s


def time_face_tracking(duration_s):
    from lipgate_models.tracker import FaceTracker

    tracker = FaceTracker()
    with print_elapsed_time():
        assert all(tracker.track(image) for _, image in media.video_frames(f"face-{duration_s}.mp4"))


def time_rendering(frame_count):
    from lipgate_edge.avatar import Life, Overlay, load_avatar

    frames = compute_frames(frame_count)
    with print_elapsed_time():
        overlay = Overlay(load_avatar("theo", (800, 480)))
        idle_animation = Life()
        for frame in frames:
            motion = idle_animation.move(frame.t, frame.motion, state="speaking")
            overlay.render(motion, caption="Going up.", elapsed=frame.t)


def time_node_rounds(round_count):
    """One node sends and another overhears it. The time includes the gateway engine's."""
    from link import exchange_until_idle
    from lipgate_gateway.core.engine import GatewayEngine
    from lipgate_gateway.core.registry import DeviceRecord
    from lipgate_link.keys import Bundle, generate_key
    from lipgate_link.node import Node

    devices = [DeviceRecord(name, "node", generate_key()) for name in "ab"]
    engine = GatewayEngine(devices)
    nodes = {device.name: Node(Bundle(device.name, "node", device.key), 0, round_seconds=1) for device in devices}
    with print_elapsed_time():
        for now in range(round_count):
            for node in nodes.values():
                node.poll(now)
            exchange_until_idle(engine, nodes, now)
            nodes["a"].read({"temperature": 21.5}, now)
            for packet in nodes["a"].outgoing():
                nodes["b"].overhear(packet, -60)
                engine.receive_packet(packet, now)
    assert nodes["a"].is_joined(round_count - 1)


def time_enrolment(device_count):
    from lipgate_gateway import setup
    from lipgate_gateway.daemon import Daemon

    async def enrol_devices():
        async with Daemon(setup.create("embedded", listen="127.0.0.1:0", web="127.0.0.1:0")) as daemon:
            with print_elapsed_time():
                await daemon.call("enrol", devices=[{"name": f"n{index}"} for index in range(device_count)])

    asyncio.run(enrol_devices())
    shutil.rmtree("embedded")


def time_voice_say(duration_s):
    samples = read_samples(duration_s)
    with print_elapsed_time(), Voice(VOICE_KEY_PATH) as voice:
        assert voice.say(samples, SAMPLE_RATE_HZ, "panel")


def time_voice_show(call_count):
    with print_elapsed_time(), Voice(VOICE_KEY_PATH) as voice:
        for _ in range(call_count):
            voice.show("thinking", "panel")


TASKS = {
    "inputs": generate_inputs,
    "site": run_site,
    "push": time_push,
    "push_motion": time_push_motion,
    **{name: partial(time_frame_attribute, name) for name in ("landmarks", "visemes", "blendshapes", "faps")},
    "read_audio": time_read_audio,
    "open_audio": time_open_audio,
    "video_frames": time_video_frames,
    "track": time_face_tracking,
    "render": time_rendering,
    "node": time_node_rounds,
    "daemon": time_enrolment,
    "say": time_voice_say,
    "show": time_voice_show,
}

if __name__ == "__main__":
    TASKS[sys.argv[1]](int(sys.argv[2]))
