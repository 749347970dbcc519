"""CPU time, wall time and peak memory of every command and public Python call, on an input and on one ten times larger.

It prints a Markdown table, in about three minutes. It needs `make setup`, Linux and the `mosquitto` program. The inputs
are generated from `--seed`. Training that needs PyTorch is excluded.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# A child's peak RSS starts at its parent's, so all work that needs a library runs in this separate script.
HELPER_COMMAND = [sys.executable, str(Path(__file__).with_name("commands_calls.py"))]
LIPGATE_COMMAND = [sys.executable, "-m", "lipgate"]
SAY_OPTIONS = "--to panel --key site/keys/announcer.key"
LARGE_INPUT_FACTOR = 10
DEVICE_COUNT = 200


class BenchmarkCase(NamedTuple):
    """`workload` is a call's name, or command lines of which the slowest counts, with {n} for the input size."""

    label: str
    workload: str
    small_size: int | None = None
    unit: str = ""


class ResourceUsage(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float


def create_gateway_case(label, *actions):
    command_lines = [f"gateway --dir fleet-{{n}} {action}" for action in actions]
    return BenchmarkCase(label, "\n".join(command_lines), DEVICE_COUNT, "devices")


STANDALONE_COMMAND_CASES = [
    BenchmarkCase("`--help`", "--help"),
    BenchmarkCase("`models`, `models verify`", "models\nmodels verify"),
    BenchmarkCase("`animate` to landmarks", "animate speech-{n}.wav -o out.csv", 60, "s"),
    BenchmarkCase("from MP3", "animate speech-{n}.mp3 -o out.csv", 60, "s"),
    BenchmarkCase(
        "to visemes, ARKit, FAP or Rhubarb cues",
        "\n".join(
            f"animate speech-{{n}}.wav -o out/ -f {name}" for name in ("visemes", "arkit", "fap", "rhubarb-json")
        ),
        60,
        "s",
    ),
    BenchmarkCase("with `--plot`", "animate speech-{n}.wav -o out.csv --plot", 60, "s"),
    BenchmarkCase("with `--runtime onnx`", "animate speech-{n}.wav -o out.csv --runtime onnx", 10, "s"),
    BenchmarkCase("with `--engine patterns`", "animate speech-{n}.wav -o out.csv --engine patterns", 10, "s"),
    BenchmarkCase("a batch", "animate clips-{n}/*/*.wav -o batch-{n}/ -f landmarks", 10, "files"),
    BenchmarkCase("to MP4", "animate speech-{n}.wav -o out.mp4", 2, "s"),
    BenchmarkCase("to GIF", "animate speech-{n}.wav -o out.gif", 2, "s"),
    BenchmarkCase("a photo, to MP4", "animate speech-{n}.wav --avatar face.jpg -o out.mp4", 2, "s"),
    BenchmarkCase("`stream`", "stream speech-{n}.wav", 1, "s"),
    BenchmarkCase("`simulate`", "simulate --nodes {n} --report out.html", 30, "nodes"),
    BenchmarkCase("`replay`", "replay links-{n}.csv", 20_000, "rows"),
    BenchmarkCase("`lipread`", "lipread face-{n}.mp4", 2, "s"),
    BenchmarkCase("`emotion` on audio", "emotion speech-{n}.wav", 60, "s"),
    BenchmarkCase("on video", "emotion face-{n}.mp4", 2, "s"),
    BenchmarkCase("`train lipread`", "train lipread words-{n} -o words.npz", 4, "clips"),
    BenchmarkCase("`train emotion`", "train emotion clips-{n} -o emotions.npz", 10, "clips"),
    BenchmarkCase("`demo --headless`", "demo --headless"),
]
GATEWAY_INIT_CASE = BenchmarkCase(
    "`gateway init`", "gateway --dir fleet-{n} init --listen 127.0.0.1:0 --web 127.0.0.1:0"
)
STOPPED_GATEWAY_CASES = [
    create_gateway_case("`gateway enrol`", "enrol fleet-{n}.csv"),
    create_gateway_case(
        "`nodes`, `node`, `readings`, `log`, `token`", "nodes", "node n1", "readings n1", "log", "token"
    ),
    create_gateway_case(
        "`grant`, `revoke`, `quarantine`, `release`, `moved`, `rotate`, `remove`",
        *("grant n1 '*'", "revoke n1 '*'", "quarantine n1", "release n1", "moved n1", "rotate n1", "remove n1"),
    ),
    create_gateway_case("`bundles`", "bundles"),
    create_gateway_case("`backup`, `restore`", "backup backup-{n}", "restore backup-{n}"),
]
GATEWAY_START_CASE = create_gateway_case("`gateway`, started and stopped", "--json")
EDGE_CASE = BenchmarkCase("`edge`, started, speaking and stopped", "", 1, "s")
SITE_COMMAND_CASES = [
    BenchmarkCase("`phrases`", "phrases clips-{n}/*/*.wav --key site/keys/panel.key -o phrases-{n}", 10, "files"),
    BenchmarkCase("`say`", f"say speech-{{n}}.wav {SAY_OPTIONS}", 1, "s"),
    BenchmarkCase("`node`", "node --key site/keys/sensor.key --input readings-{n}.jsonl", 20, "readings"),
    BenchmarkCase("`gateway status`, running", "gateway --dir site status"),
    BenchmarkCase("`doctor`", "doctor --key site/keys/spare.key --screen none --speaker none"),
]
SITE_CALL_CASES = [BenchmarkCase("`Voice.say`", "say", 1, "s"), BenchmarkCase("`Voice.show`", "show", 10, "calls")]
STANDALONE_CALL_CASES = [
    BenchmarkCase("`LipSync.push`, 20 ms at a time", "push", 10, "s"),
    BenchmarkCase("`LipSync.push_motion`, all at once", "push_motion", 60, "s"),
    *(
        BenchmarkCase(f"`Frame.{view}`", view, 1000, "frames")
        for view in ("landmarks", "visemes", "blendshapes", "faps")
    ),
    BenchmarkCase("`read_audio`, MP3", "read_audio", 60, "s"),
    BenchmarkCase("`open_audio`, WAV", "open_audio", 60, "s"),
    BenchmarkCase("`video_frames`", "video_frames", 2, "s"),
    BenchmarkCase("`FaceTracker.track`, with those frames", "track", 2, "s"),
    BenchmarkCase("`load_avatar`, `Life.move`, `Overlay.render`", "render", 100, "frames"),
    BenchmarkCase("`Node.read`, `.overhear`, `.poll`", "node", 1000, "rounds"),
    BenchmarkCase("`Daemon.call` to enrol", "daemon", DEVICE_COUNT, "devices"),
]


class MeasuredProcess(subprocess.Popen):
    def __init__(self, command, stdout=subprocess.DEVNULL):
        self.usage = None
        self._start_time = time.monotonic()
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(command, stdout=stdout, stderr=self._stderr_file)

    def wait_for_usage(self):
        """Wait for a successful exit, then set and return `usage`."""
        _, status, rusage = os.wait4(self.pid, 0)
        wall_s = time.monotonic() - self._start_time
        self.returncode = os.waitstatus_to_exitcode(status)
        with self._stderr_file:
            self._stderr_file.seek(0)
            assert not self.returncode, f"{shlex.join(self.args)[:200]} failed:\n{self._stderr_file.read().decode()}"
        self.usage = ResourceUsage(rusage.ru_utime + rusage.ru_stime, wall_s, rusage.ru_maxrss / 1024)
        return self.usage


def build_command(command_line, size=None):
    """Return the argument list for `command_line`, with {n} substituted and directory globs expanded."""
    command = list(LIPGATE_COMMAND)
    for word in shlex.split(command_line.format(n=size)):
        command += map(str, sorted(Path().glob(word))) if "*/" in word else [word]
    return command


def measure_commands(command_lines, size):
    return max(MeasuredProcess(build_command(line, size)).wait_for_usage() for line in command_lines.splitlines())


def measure_call(call_name, size):
    """The times are the call's own, excluding imports; the memory is the whole process's."""
    with MeasuredProcess([*HELPER_COMMAND, call_name, str(size)], subprocess.PIPE) as process:
        output = process.stdout.read()
        peak_mb = process.wait_for_usage().peak_mb
    cpu_s, wall_s = json.loads(output)
    return ResourceUsage(cpu_s, wall_s, peak_mb)


@contextmanager
def run_service(command, ready_marker):
    """Yield the process once it has printed `ready_marker`. Its `usage` is set on exit."""
    with MeasuredProcess(command, subprocess.PIPE) as process:
        try:
            assert any(ready_marker in line for line in process.stdout), f"{shlex.join(command)} did not start"
            yield process
        finally:
            process.terminate()
            process.wait_for_usage()


def run_appliance():
    return run_service(build_command("edge --config edge.toml --json"), b'"present": true')


def measure_gateway_start(command_line, size):
    with run_service(build_command(command_line, size), b"brokers") as process:
        pass
    return process.usage


def measure_appliance_speech(_workload, size):
    with run_appliance() as process:
        measure_commands(f"say speech-{{n}}.wav {SAY_OPTIONS}", size)
    return process.usage


def run_benchmarks(pattern):
    """Yield each case that matches `pattern`, with its usage at each input size."""

    def run_cases(cases, measure_usage):
        for case in cases:
            if re.search(pattern, f"{case.label} {case.workload}"):
                sizes = [case.small_size, LARGE_INPUT_FACTOR * case.small_size] if case.small_size else [None]
                yield case, [measure_usage(case.workload, size) for size in sizes]

    yield from run_cases(STANDALONE_COMMAND_CASES, measure_commands)
    if re.search(pattern, "gateway"):
        fleet_sizes = [DEVICE_COUNT, LARGE_INPUT_FACTOR * DEVICE_COUNT]
        yield GATEWAY_INIT_CASE, [max(measure_commands(GATEWAY_INIT_CASE.workload, size) for size in fleet_sizes)]
        yield from run_cases(STOPPED_GATEWAY_CASES, measure_commands)
        yield from run_cases([GATEWAY_START_CASE], measure_gateway_start)
    with run_service([*HELPER_COMMAND, "site", "0"], b"ready"):
        yield from run_cases([EDGE_CASE], measure_appliance_speech)
        with run_appliance():
            yield from run_cases(SITE_COMMAND_CASES, measure_commands)
            yield from run_cases(SITE_CALL_CASES, measure_call)
    yield from run_cases(STANDALONE_CALL_CASES, measure_call)


def format_seconds(seconds):
    return f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"


def format_markdown_row(case, usages):
    cells = [
        case.label,
        f"{case.small_size:,} {case.unit}" if case.small_size else "",
        ", ".join(format_seconds(usage.cpu_s) for usage in usages),
        ", ".join(format_seconds(usage.wall_s) for usage in usages),
        ", ".join(f"{usage.peak_mb:.0f}" for usage in usages),
    ]
    return f"| {' | '.join(cells)} |"


def serialise_row(case, usages):
    costs = [usage._asdict() for usage in usages]
    return {"what": case.label, "size": case.small_size, "unit": case.unit, "costs": costs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose label or arguments match")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        subprocess.run([*HELPER_COMMAND, "inputs", str(args.seed)], check=True)
        if args.json:
            print(json.dumps([serialise_row(case, usages) for case, usages in run_benchmarks(args.only)]))
            return
        print("| What | Smaller input | CPU, s | Wall, s | Peak, MB |\n|---|---|---|---|---|")
        for case, usages in run_benchmarks(args.only):
            print(format_markdown_row(case, usages), flush=True)


if __name__ == "__main__":
    main()
