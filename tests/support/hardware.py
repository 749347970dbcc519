"""Real substitutes for a board's hardware: a private PulseAudio null sink, and an X server."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.programs import require_program
from tests.support.waiting import wait_until


class NullSink:
    """A paced sound card, named `pulse` under `environment`, whose input records its output. `stop` unplugs it."""

    SAMPLE_RATE_HZ = 48000

    def __init__(self):
        self._program = require_program("pulseaudio")
        self._directory = Path(tempfile.mkdtemp())
        self._socket_path = self._directory / "native"
        self._process = None
        (self._directory / "client.conf").write_text("autospawn = no\n")
        self.environment = {
            "PULSE_SERVER": f"unix:{self._socket_path}",
            "PULSE_CLIENTCONFIG": str(self._directory / "client.conf"),
            "PULSE_COOKIE": str(self._directory / "cookie"),
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        home_variables = dict.fromkeys(["HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"], str(self._directory))
        self._process = subprocess.Popen(
            [
                *(self._program, "-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm"),
                *("-L", f"module-null-sink sink_name=panel rate={self.SAMPLE_RATE_HZ} norewinds=1"),
                *("-L", f"module-native-protocol-unix auth-anonymous=1 socket={self._socket_path}"),
            ],
            env={"PATH": os.environ["PATH"], **home_variables},
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._socket_path.exists, "PulseAudio's socket")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            self._socket_path.unlink(missing_ok=True)

    def start_recorder(self, stdout):
        """Return a process that writes the sink's output to `stdout`, as mono float32."""
        options = ["--format=float32le", "--channels=1", "--latency-msec=5", f"--rate={self.SAMPLE_RATE_HZ}"]
        command = [require_program("parec"), "--device=panel.monitor", *options]
        return subprocess.Popen(command, env=os.environ | self.environment, stdout=stdout)

    @contextmanager
    def record_audio(self):
        """Yield a function that returns all samples played so far."""
        path = self._directory / "recording"
        with path.open("wb") as file, self.start_recorder(file) as recorder:
            try:
                wait_until(lambda: path.stat().st_size, "the first recorded samples")
                yield lambda: np.fromfile(path, np.float32)
            finally:
                recorder.kill()


class Xvfb:
    def __init__(self, size=(640, 480)):
        self._program = require_program("Xvfb")
        self.size = size

    def __enter__(self):
        self._directory = tempfile.mkdtemp()
        screen_options = ["-screen", "0", "{}x{}x24".format(*self.size), "-fbdir", self._directory]
        command = [self._program, "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-nocursor", *screen_options]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.display = f":{int(self._process.stdout.readline())}"
        self._framebuffer = np.memmap(Path(self._directory, "Xvfb_screen0"), np.uint8, "r")
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.communicate()
        shutil.rmtree(self._directory)

    def capture_image(self, region=np.s_[:, :]):
        """Return `region` of the screen as a (height, width, 3) RGB array."""
        width, height = self.size
        bgra_pixels = self._framebuffer[-4 * width * height :].reshape(height, width, 4)
        return np.array(bgra_pixels[region][..., 2::-1])
