"""The cost of lip reading and emotion recognition on an appliance whose camera is a video of a face.

The `speech` part runs `lipgate edge` under Xvfb, on a PulseAudio null sink, behind Mosquitto and the gateway. It needs
those programs and an otherwise idle machine.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from lipgate import Voice
from lipgate_edge.devices.camera import open_file_camera
from lipgate_edge.perception.loop import PerceptionLoop
from lipgate_edge.perception.media_files import read_mouth_clip
from lipgate_edge.settings import SensesSettings
from lipgate_models.lipread import MouthClip
from lipgate_models.lipread.enrolment import WordExample, pack_examples
from tests.support.hardware import NullSink, Xvfb
from tests.support.installation import Installation

CAMERA_FPS = 25
ENROLMENT_FRAMES = 75
EXAMPLES_PER_WORD = 5
TONE_SAMPLE_RATE_HZ = 16000
TONE_FREQUENCY_HZ = 400
TONE_AMPLITUDE = 0.3
MIN_AUDIBLE_AMPLITUDE = 0.1
MAX_PREDICTION_ERROR = 0.005
FADE_SAMPLES = NullSink.SAMPLE_RATE_HZ // 20
MIN_GLITCH_SPACING_SAMPLES = NullSink.SAMPLE_RATE_HZ // 100
DRAIN_DELAY_S = 0.3


class CountingCamera:
    def __init__(self, camera):
        self.capture_count = 0
        self._camera = camera

    def capture(self, timeout):
        self.capture_count += 1
        return self._camera.capture(timeout)


def write_word_model(video_path: Path, model_path: Path) -> None:
    """Enrol the two halves of the video as two words. The cost does not depend on which words they are."""
    halves = np.array_split(read_mouth_clip(video_path).images[:ENROLMENT_FRAMES], 2)
    examples = [WordExample.from_clip(str(index), MouthClip(images)) for index, images in enumerate(halves)]
    model_path.write_bytes(pack_examples(examples * EXAMPLES_PER_WORD))


def measure_cpu_cost(video_path: Path, model_path: Path, duration_s: float) -> dict:
    perception = PerceptionLoop(SensesSettings(lipread=True, words=model_path, emotion=True))
    stop_event = threading.Event()
    events = []
    with closing(open_file_camera(video_path)) as file_camera:
        camera = CountingCamera(file_camera)
        threading.Timer(duration_s, stop_event.set).start()
        start_cpu_s = time.thread_time()
        perception.run(camera, stop_event, events.append)
        frame_cpu_s = (time.thread_time() - start_cpu_s) / camera.capture_count
    return {
        "ms_a_frame": round(1000 * frame_cpu_s, 2),
        "percent_at_25_fps": round(100 * CAMERA_FPS * frame_cpu_s, 1),
        "events": events,
    }


def trim_silence(samples: np.ndarray) -> np.ndarray:
    audible_indices = np.flatnonzero(np.abs(samples) > MIN_AUDIBLE_AMPLITUDE)
    return samples[audible_indices[0] : audible_indices[-1]]


def count_glitches(tone: np.ndarray) -> int:
    """Count the discontinuities in a sine wave, in which each sample is a linear function of the previous two."""
    tone = tone[FADE_SAMPLES:-FADE_SAMPLES]
    coefficient = 2 * np.cos(2 * np.pi * TONE_FREQUENCY_HZ / NullSink.SAMPLE_RATE_HZ)
    prediction_errors = tone[2:] + tone[:-2] - coefficient * tone[1:-1]
    error_indices = np.flatnonzero(np.abs(prediction_errors) > MAX_PREDICTION_ERROR)
    return int((np.diff(error_indices, prepend=-len(tone)) > MIN_GLITCH_SPACING_SAMPLES).sum())


def measure_tone(voice: Voice, sink: NullSink, duration_s: float) -> dict:
    sample_indices = np.arange(round(duration_s * TONE_SAMPLE_RATE_HZ))
    tone = TONE_AMPLITUDE * np.sin(2 * np.pi * TONE_FREQUENCY_HZ / TONE_SAMPLE_RATE_HZ * sample_indices)
    with sink.record_audio() as get_recorded_samples:
        outcome = voice.say(tone.astype(np.float32), TONE_SAMPLE_RATE_HZ, "lobby")
        time.sleep(DRAIN_DELAY_S)
        played_tone = trim_silence(get_recorded_samples())
    excess_s = len(played_tone) / NullSink.SAMPLE_RATE_HZ - duration_s
    return {"played": bool(outcome), "breaks": count_glitches(played_tone), "longer_ms": round(1000 * excess_s)}


def measure_speech(video_path: Path, model_path: Path, duration_s: float) -> dict:
    """Play a tone through the gateway to the sound card, without and with perception."""
    base_settings = 'log = "error"\nspeaker.name = "pulse"\nscreen.kind = "fullscreen"\n'
    perception_settings = f"""{base_settings}
        camera = {{ kind = "file", file = {json.dumps(str(video_path.resolve()))} }}
        senses = {{ lipread = true, words = {json.dumps(str(model_path))}, emotion = true }}"""
    results = {"load_average": round(os.getloadavg()[0], 2)}
    with (
        tempfile.TemporaryDirectory() as directory,
        Installation(Path(directory)) as installation,
        NullSink() as sink,
        Xvfb((800, 480)) as screen,
    ):
        environment = sink.environment | {"DISPLAY": screen.display, "SDL_FRAMEBUFFER_ACCELERATION": "0"}
        for name, settings in (("senses_off", base_settings), ("senses_on", perception_settings)):
            with (
                installation.create_edge_service(settings, environment=environment) as service,
                Voice(installation.voice_key_path) as voice,
            ):
                service.wait_for_event("gateway", present=True)
                if settings is perception_settings:
                    service.wait_for_event("presence", present=True)
                results[name] = measure_tone(voice, sink, duration_s)
    return results


def main() -> None:
    measurements = {"cost": measure_cpu_cost, "speech": measure_speech}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "words.npz")
        write_word_model(args.video, model_path)
        for name in args.only:
            results |= measurements[name](args.video, model_path, args.seconds)
    print(json.dumps(results) if args.json else "\n".join(f"{name}: {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
