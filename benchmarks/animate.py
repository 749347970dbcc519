"""CPU time and memory of `lipgate animate` on long files, including start-up, and the jitter of `lipgate stream`.

The input is the demo's recordings, repeated. Each result is the best of `--runs`.
Given the directory of a lip-sync benchmark set (clips/ and stops.tsv), it also scores the mouth cues.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import av
import numpy as np

from lipgate_edge.export.formats import EXPORT_FORMATS
from lipgate_link.pcm import encode_pcm
from lipgate_models.media import read_audio
from tests.support.programs import compile_lipgate
from tests.support.speech import RECORDINGS_DIRECTORY

LIPGATE_COMMAND = [sys.executable, "-m", "lipgate"]
CUE_TOLERANCE_S = 0.02
# A child inherits its parent's peak memory, so a small intermediate process starts and measures the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def write_speech_file(path: Path, duration_s: float, sample_rate: int, codec: str | None = None) -> Path:
    """Write the demo's recordings, repeated to `duration_s`, with the FFmpeg encoder `codec` or else as 16-bit WAV."""
    recordings = [read_audio(file, resample=sample_rate)[0] for file in sorted(RECORDINGS_DIRECTORY.glob("*.opus"))]
    samples = np.resize(np.concatenate(recordings), round(duration_s * sample_rate))
    if codec is None:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, sample_rate, 0, "NONE", ""))
            file.writeframes(encode_pcm(samples))
        return path
    with av.open(str(path), "w") as container:
        options = {"compression_level": "0" if codec == "libopus" else "7"}
        stream = container.add_stream(codec, sample_rate, options, layout="mono")
        for offset in range(0, len(samples), sample_rate):
            frame = av.AudioFrame.from_ndarray(samples[None, offset : offset + sample_rate], "fltp", "mono")
            frame.sample_rate = sample_rate
            frame.pts = offset
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def measure_export(audio_path: Path, format_name: str, run_count: int) -> dict[str, float]:
    output_path = audio_path.with_name(f"output{EXPORT_FORMATS[format_name].suffix}")
    arguments = ["animate", audio_path, "-f", format_name, "-o", output_path]
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, *LIPGATE_COMMAND, *arguments]
    cpu_seconds, peak_mb = min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(run_count))
    return {"cpu_seconds": round(cpu_seconds, 2), "peak_mb": round(peak_mb)}


def measure_stream_jitter(audio_path: Path) -> dict[str, float]:
    """Return the deviation of the frames' arrival times from a constant delay."""
    with subprocess.Popen([*LIPGATE_COMMAND, "stream", audio_path], stdout=subprocess.PIPE) as process:
        arrivals = [(time.monotonic(), json.loads(line)) for line in process.stdout]
    delays_s = np.array([arrival_time - frame["t"] for arrival_time, frame in arrivals if frame["speaking"]])
    jitter_ms = np.abs(delays_s - np.median(delays_s)) * 1000
    return {"jitter_ms_median": round(np.median(jitter_ms), 2), "jitter_ms_p99": round(np.percentile(jitter_ms, 99), 2)}


def score_cues(data_directory: Path, output_directory: Path) -> dict[str, float]:
    """Return how often shape A is within CUE_TOLERANCE_S of a bilabial (p, b, m), and of a t, d, n, k or g."""
    with (data_directory / "stops.tsv").open() as file:
        stops = list(csv.DictReader(file, delimiter="\t"))
    clip_names = {stop["clip"] for stop in stops}
    clip_paths = [path for path in (data_directory / "clips").iterdir() if path.stem in clip_names]
    command = [*LIPGATE_COMMAND, "animate", *clip_paths, "-f", "rhubarb-json", "-o", f"{output_directory}/"]
    subprocess.run(command, check=True)
    cues_by_clip = {
        path.stem: json.loads((output_directory / f"{path.stem}.json").read_text())["mouthCues"] for path in clip_paths
    }
    bilabial_hits = []
    other_hits = []
    for stop in stops:
        start_s = float(stop["start"]) - CUE_TOLERANCE_S
        end_s = float(stop["end"]) + CUE_TOLERANCE_S
        shapes = [cue["value"] for cue in cues_by_clip[stop["clip"]] if cue["start"] < end_s and cue["end"] > start_s]
        hits = bilabial_hits if stop["bilabial"] == "1" else other_hits
        hits.append("A" in shapes)
    durations_s = [cue["end"] - cue["start"] for cues in cues_by_clip.values() for cue in cues]
    return {
        "a_on_pbm": round(np.mean(bilabial_hits), 2),
        "a_on_others": round(np.mean(other_hits), 2),
        "cues_a_second": round(1 / np.mean(durations_s), 2),
    }


def run_benchmarks(work_directory: Path, minutes: float, run_count: int) -> dict[str, dict[str, float]]:
    results = {}
    wav_path = write_speech_file(work_directory / "speech.wav", 60 * minutes, 16000)
    for format_name in ("landmarks", "visemes", "arkit", "fap", "rhubarb-json"):
        results[f"{minutes:g} min, WAV 16 kHz to {format_name}"] = measure_export(wav_path, format_name, run_count)
    for label, extension, sample_rate, codec in [
        ("WAV 48 kHz", "wav", 48000, None),
        ("FLAC 16 kHz", "flac", 16000, "flac"),
        ("MP3 44.1 kHz", "mp3", 44100, "libmp3lame"),
        ("Opus", "opus", 48000, "libopus"),
    ]:
        audio_path = write_speech_file(work_directory / f"encoded.{extension}", 60 * minutes, sample_rate, codec)
        results[f"{minutes:g} min, {label} to landmarks"] = measure_export(audio_path, "landmarks", run_count)
    long_path = write_speech_file(work_directory / "long.wav", 360 * minutes, 16000)
    results[f"{6 * minutes:g} min, WAV 16 kHz to landmarks"] = measure_export(long_path, "landmarks", run_count=1)
    short_path = write_speech_file(work_directory / "short.wav", 20, 16000)
    results["20 s streamed as JSON lines"] = measure_stream_jitter(short_path)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", nargs="?", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    compile_lipgate()
    with tempfile.TemporaryDirectory() as work_directory:
        results = run_benchmarks(Path(work_directory), args.minutes, args.runs)
        if args.data_directory:
            results["cartoon cues"] = score_cues(args.data_directory, Path(work_directory))
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for label, metrics in results.items():
        print(f"{label:40}", "  ".join(f"{name} {value:g}" for name, value in metrics.items()))


if __name__ == "__main__":
    main()
