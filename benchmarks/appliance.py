"""The appliance's audio-video synchronisation, latency, CPU, memory, start-up time and recovery time.

`drift` and `endurance` run on a simulated clock. The others run `lipgate edge` at 800x480 and 30 fps with Xvfb, a
PulseAudio null sink, Mosquitto and the gateway. They require those programs and an otherwise idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from lipgate import LipSync, Voice
from lipgate_edge.face import Face
from lipgate_edge.playback import Player, SpeechStream
from lipgate_edge.playback.lip_animator import LipAnimator
from lipgate_edge.runtime.display_state import DisplayState
from lipgate_link.protocol.header import KIND_OFFSET, PacketKind
from lipgate_models.lipsync import FPS
from lipgate_models.rig import Channel
from tests.support.brokers import RecordingMqttClient
from tests.support.hardware import NullSink, Xvfb
from tests.support.installation import Installation, ServiceProcess
from tests.support.programs import compile_lipgate
from tests.support.site import VirtualSite
from tests.support.speech import encode_pcm, load_speech
from tests.support.waiting import wait_until

SAMPLE_RATE_HZ = 16000
CHUNK_SAMPLES = 320
SCREEN_SIZE = (800, 480)
SCREEN_FPS = 30
MOUTH_REGION = np.s_[290:355, 385:415:3]
MIN_SKIN_GREEN = 145
MAX_SKIN_GREEN = 215
MAX_LAG_MS = 200
MIN_SYNC_CORRELATION = 0.6
MIN_AUDIBLE_AMPLITUDE = 0.1
SIMULATED_LATENCY_S = 0.06
OUTAGE_S = 6
RECOVERY_TIMEOUT_S = 60
SPEECH = load_speech("notice")[: 18 * SAMPLE_RATE_HZ]
PULSE = np.full(SAMPLE_RATE_HZ // 5, 0.3, np.float32)


def count_mouth_pixels(region):
    """Return the number of pixels that are not skin, which increases with the opening of the mouth."""
    green = region[..., 1]
    return int(np.count_nonzero((green < MIN_SKIN_GREEN) | (green > MAX_SKIN_GREEN)))


def estimate_lip_lag_ms(audio, sample_rate, audio_start_time, mouth_samples):
    """Return the lag of the displayed mouth behind the model's lip gap for the recorded audio.

    `mouth_samples` is a list of (time, mouth pixel count).
    """
    gap = LipSync(sample_rate).push_motion(audio)[:, Channel.GAP]
    gap_times = audio_start_time + np.arange(len(gap)) / FPS
    sample_times, pixel_counts = np.transpose(mouth_samples)
    start_time = max(sample_times[0], audio_start_time) + 1
    end_time = min(sample_times[-1], audio_start_time + len(gap) / FPS) - 0.5
    times = np.arange(start_time, end_time, 0.001)
    displayed = pixel_counts[np.searchsorted(sample_times, times, "right") - 1]
    correlations = {
        lag_ms: np.corrcoef(displayed, np.interp(times - lag_ms / 1000, gap_times, gap))[0, 1]
        for lag_ms in range(-MAX_LAG_MS, MAX_LAG_MS + 1)
    }
    best_lag_ms = max(correlations, key=correlations.get)
    correlation = correlations[best_lag_ms]
    assert correlation > MIN_SYNC_CORRELATION, f"the mouth does not follow the audio: correlation {correlation:.2f}"
    return best_lag_ms


def read_memory_mb(process_id="self", field="VmRSS"):
    return int(Path(f"/proc/{process_id}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


class MouthRecordingScreen:
    size = SCREEN_SIZE
    problem = None

    def __init__(self, clock):
        self.mouth_samples = []
        self._clock = clock

    def show(self, image, changed=None):
        self.mouth_samples.append((self._clock(), count_mouth_pixels(image[MOUTH_REGION])))


def simulate_drift(clock_error_ppm, duration_s):
    """Return the lip lag at the start and at the end of a live stream. The reported latency has an error of ±3 ms."""
    now = 0.0
    random = np.random.default_rng(0)
    block_period_s = 0.02 / (1 + clock_error_ppm / 1e6)
    player = Player(clock=lambda: now)
    animator = LipAnimator()
    screen = MouthRecordingScreen(lambda: now)
    face = Face(screen)
    face.get_display_state = lambda ahead_s: DisplayState(
        animator.get_motion(player.get_position(ahead_s)), "speaking", disconnected=False
    )
    player.open_stream(SpeechStream(0, SAMPLE_RATE_HZ))
    sent_count = 0
    block_index = 0
    lags_ms = {}
    for label, window_start_s in [("start", 0.0), ("end", duration_s)]:
        blocks = []
        screen.mouth_samples.clear()
        frame_index = round(window_start_s * SCREEN_FPS)
        while block_index * block_period_s < window_start_s + len(SPEECH) / SAMPLE_RATE_HZ:
            now = block_index * block_period_s
            while sent_count <= now * SAMPLE_RATE_HZ:
                player.add_samples(0, SPEECH[sent_count % len(SPEECH) :][:CHUNK_SAMPLES])
                sent_count += CHUNK_SAMPLES
            block = player.pull_samples(960, 48000, SIMULATED_LATENCY_S + random.uniform(-0.003, 0.003))
            if now >= window_start_s:
                blocks.append(block)
            block_index += 1
            while (now := frame_index / SCREEN_FPS) < block_index * block_period_s:
                face.draw_frame(now)
                frame_index += 1
        audio_start_time = (block_index - len(blocks)) * block_period_s + SIMULATED_LATENCY_S
        lags_ms[label] = estimate_lip_lag_ms(np.concatenate(blocks), 48000, audio_start_time, screen.mouth_samples)
    return lags_ms


def measure_drift(args):
    return {
        f"lips_late_ms_{clock_error_ppm:+}ppm_{label}": lag_ms
        for clock_error_ppm in (200, -200)
        for label, lag_ms in simulate_drift(clock_error_ppm, 60 * args.minutes).items()
    }


def measure_endurance(args):
    """Measure memory growth over short utterances with distinct captions, from the gateway to the rendered frame."""
    site = VirtualSite()
    appliance = site.lobby
    animator = LipAnimator()
    screen = MouthRecordingScreen(lambda: 0)
    face = Face(screen)

    def get_display_state(ahead_s):
        position = appliance.player.get_position(ahead_s)
        display_state = appliance.state_machine.display.get_display_state(position, appliance.player.clock())
        return display_state._replace(speech_motion=animator.get_motion(position))

    face.get_display_state = get_display_state
    memory_mb = []
    for index in range(args.utterances):
        speech = site.start_speech(encode_pcm(SPEECH[index % 150 * 1600 :][:1600]), caption=f"Floor {index}")
        site.run_for(0.15, step=0.05)
        face.draw_frame(site.now)
        assert site.wait_for_outcome(speech) == ("played", "")
        for harness_log in (
            site.recorded_packets,
            site.events,
            site.assistant.events,
            appliance.audio_blocks,
            appliance.reports,
            screen.mouth_samples,
        ):
            harness_log.clear()
        memory_mb.append(read_memory_mb())
    return {
        "utterances": args.utterances,
        "growth_after_first_tenth_mb": memory_mb[-1] - memory_mb[len(memory_mb) // 10],
    }


@dataclass
class ApplianceTestbed:
    installation: Installation
    sink: NullSink
    screen: Xvfb
    edge: ServiceProcess

    @contextmanager
    def record_blocks(self):
        """Yield a growing list of (arrival time, samples) from the sink."""
        blocks = []

        def read_blocks():
            while block_bytes := recorder.stdout.read(4 * 96):
                blocks.append((time.monotonic(), np.frombuffer(block_bytes, np.float32)))

        with self.sink.start_recorder(subprocess.PIPE) as recorder:
            reader = threading.Thread(target=read_blocks)
            reader.start()
            try:
                wait_until(lambda: blocks, "the first recorded block")
                yield blocks
            finally:
                recorder.kill()
                reader.join()

    def read_cpu_seconds(self):
        schedstat_paths = Path(f"/proc/{self.edge.process.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in schedstat_paths) / 1e9

    def measure_cpu_percent(self, workload):
        start_cpu_s = self.read_cpu_seconds()
        start_time = time.monotonic()
        workload()
        return 100 * (self.read_cpu_seconds() - start_cpu_s) / (time.monotonic() - start_time)


@contextmanager
def start_testbed():
    compile_lipgate()
    settings = 'log = "error"\nspeaker.name = "pulse"\nscreen.kind = "fullscreen"'
    with (
        tempfile.TemporaryDirectory() as directory,
        Installation(Path(directory)) as installation,
        NullSink() as sink,
        Xvfb(SCREEN_SIZE) as screen,
    ):
        # Xvfb has no GPU, and SDL would emulate one in the measured process.
        environment = sink.environment | {"DISPLAY": screen.display, "SDL_FRAMEBUFFER_ACCELERATION": "0"}
        with installation.create_edge_service(settings, environment=environment) as edge:
            edge.wait_for_event("gateway", present=True)
            yield ApplianceTestbed(installation, sink, screen, edge)


def iter_real_time_chunks(samples):
    start_time = time.monotonic()
    for offset in range(0, len(samples), CHUNK_SAMPLES):
        time.sleep(max(start_time + offset / SAMPLE_RATE_HZ - time.monotonic(), 0))
        yield samples[offset : offset + CHUNK_SAMPLES]


def find_onset_time(blocks, start_time):
    """Return the arrival time of the first audible block after `start_time`, or None."""
    for arrival_time, samples in blocks:
        if arrival_time > start_time and np.abs(samples).max() > MIN_AUDIBLE_AMPLITUDE:
            return arrival_time
    return None


def measure_sync(testbed):
    mouth_samples = []
    with Voice(testbed.installation.voice_key_path) as voice, testbed.record_blocks() as blocks:
        sender = threading.Thread(target=voice.say, args=(SPEECH, SAMPLE_RATE_HZ, "lobby"))
        sender.start()
        while sender.is_alive():
            mouth_samples.append((time.monotonic(), count_mouth_pixels(testbed.screen.capture_image(MOUTH_REGION))))
            time.sleep(0.002)
    arrival_times, sample_blocks = zip(*blocks, strict=True)
    end_offsets_s = np.cumsum([len(samples) for samples in sample_blocks]) / NullSink.SAMPLE_RATE_HZ
    audio_start_time = np.median(np.subtract(arrival_times, end_offsets_s))
    audio = np.concatenate(sample_blocks)
    return {"lips_late_ms": estimate_lip_lag_ms(audio, NullSink.SAMPLE_RATE_HZ, audio_start_time, mouth_samples)}


def measure_latency(testbed):
    """The gateway's latency is from the broker's delivery of a chunk to that of its copy, so it includes one hop."""
    metrics = {}
    uplink_topic = "lipgate/up/assistant"
    downlink_topic = "lipgate/down/lobby"
    with Voice(testbed.installation.voice_key_path) as voice:
        with testbed.record_blocks() as blocks:
            for source in ("file", "live"):
                delays_ms = []
                for _ in range(20):
                    start_time = time.monotonic()
                    assert voice.say(
                        iter_real_time_chunks(PULSE) if source == "live" else PULSE, SAMPLE_RATE_HZ, "lobby"
                    )
                    delays_ms.append(1000 * (find_onset_time(blocks, start_time) - start_time))
                    time.sleep(0.107)  # not a multiple of the audio block period
                metrics[f"{source}_to_sound_median_ms"] = np.median(delays_ms)
                metrics[f"{source}_to_sound_worst_ms"] = max(delays_ms)
        with RecordingMqttClient(testbed.installation.broker.port, uplink_topic, downlink_topic) as observer:
            assert voice.say(iter_real_time_chunks(SPEECH), SAMPLE_RATE_HZ, "lobby")
    chunks = [message for message in observer.messages if message.payload[KIND_OFFSET] == PacketKind.AUDIO]
    uplink_times = [chunk.timestamp for chunk in chunks if chunk.topic == uplink_topic]
    downlink_times = [chunk.timestamp for chunk in chunks if chunk.topic == downlink_topic]
    median_ms, p99_ms = 1000 * np.percentile(np.subtract(downlink_times, uplink_times), [50, 99])
    return metrics | {"gateway_median_ms": median_ms, "gateway_p99_ms": p99_ms}


def measure_resource_use(testbed):
    metrics = {}
    with Voice(testbed.installation.voice_key_path) as voice:

        def measure_speech(audio):
            return testbed.measure_cpu_percent(
                lambda: voice.say(audio, SAMPLE_RATE_HZ, "lobby", caption="Attention please.")
            )

        metrics["speaking_cpu_percent"] = measure_speech(SPEECH)
        metrics["speaking_live_cpu_percent"] = measure_speech(iter_real_time_chunks(SPEECH))
    time.sleep(2)
    metrics["idle_cpu_percent"] = testbed.measure_cpu_percent(lambda: time.sleep(30))
    metrics["peak_resident_mb"] = read_memory_mb(testbed.edge.process.pid, "VmHWM")
    return metrics


def measure_start_up(testbed):
    wall_times_s = []
    cpu_times_s = []
    for _ in range(5):
        testbed.edge.stop()
        wait_until(lambda: not testbed.screen.capture_image(MOUTH_REGION).any(), "a blank screen")
        start_time = time.monotonic()
        testbed.edge.start()
        wait_until(lambda: testbed.screen.capture_image(MOUTH_REGION).any(), "the first frame")
        wall_times_s.append(time.monotonic() - start_time)
        cpu_times_s.append(testbed.read_cpu_seconds())
    testbed.edge.wait_for_event("gateway", present=True)
    return {"face_on_screen_median_s": np.median(wall_times_s), "face_on_screen_cpu_s": np.median(cpu_times_s)}


def measure_recovery(testbed):
    """Stop each dependency for OUTAGE_S, and measure the time from its restart to the first audio."""
    installation = testbed.installation
    services = {"broker": installation.broker, "gateway": installation.gateway, "speaker": testbed.sink}
    metrics = {}
    with Voice(installation.voice_key_path) as voice:
        for name, service in services.items():
            service.stop()
            time.sleep(OUTAGE_S)
            service.start()
            wait_until(lambda: installation.gateway.lines, "the gateway to start")
            restart_time = time.monotonic()
            with testbed.record_blocks() as blocks:
                while not (onset_time := find_onset_time(blocks, restart_time)):
                    elapsed_s = time.monotonic() - restart_time
                    assert elapsed_s < RECOVERY_TIMEOUT_S, f"no audio {RECOVERY_TIMEOUT_S} s after the {name} restarted"
                    with suppress(OSError):
                        voice.say(PULSE, SAMPLE_RATE_HZ, "lobby")
            metrics[f"speaks_after_{name}_s"] = onset_time - restart_time
    return metrics


SIMULATED_BENCHMARKS = {"drift": measure_drift, "endurance": measure_endurance}
REAL_TIME_BENCHMARKS = {
    "cost": measure_resource_use,
    "sync": measure_sync,
    "latency": measure_latency,
    "start": measure_start_up,
    "recovery": measure_recovery,
}


def main():
    benchmark_names = [*SIMULATED_BENCHMARKS, *REAL_TIME_BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmark_names, default=benchmark_names)
    parser.add_argument("--minutes", type=float, default=30, help="duration of the stream in `drift`")
    parser.add_argument("--utterances", type=int, default=10_000, help="number of utterances in `endurance`")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    metrics = {"load_average": os.getloadavg()[0]}
    for name in args.only:
        if name in SIMULATED_BENCHMARKS:
            metrics |= SIMULATED_BENCHMARKS[name](args)
    if real_time_names := [name for name in args.only if name in REAL_TIME_BENCHMARKS]:
        with start_testbed() as testbed:
            for name in real_time_names:
                metrics |= REAL_TIME_BENCHMARKS[name](testbed)
    metrics = {name: round(float(value), 2) for name, value in metrics.items()}
    print(json.dumps(metrics) if args.json else "\n".join(f"{name:34} {value:g}" for name, value in metrics.items()))


if __name__ == "__main__":
    main()
