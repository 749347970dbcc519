"""A QEMU guest with a virtual GPU, sound card and serial port, controlled through QMP and the guest agent."""

import base64
import json
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

SCREEN_WIDTH_PX = 800
SCREEN_HEIGHT_PX = 480
SAMPLE_RATE_HZ = 16000
WAV_HEADER_BYTES = 44
SOCKET_TIMEOUT_S = 900
# The sound card takes the ID of a Raspberry Pi's first HDMI output, and like that has no hardware mixer.
KERNEL_ARGUMENTS = "root=/dev/vda rw console=hvc0 quiet mitigations=off snd_hda_intel.id=vc4hdmi0"


def wait_until(condition, description, timeout=900):
    """Return the first true result of `condition`. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{description} not met within timeout={timeout} s")
        time.sleep(0.2)
    return result


class JsonChannel:
    """A client for the line-based JSON protocol that QMP and the guest agent share."""

    def __init__(self, path):
        connection = socket.socket(socket.AF_UNIX)
        wait_until(lambda: connection.connect_ex(str(path)) == 0, f"connection to {path}")
        connection.settimeout(SOCKET_TIMEOUT_S)
        self._stream = connection.makefile("rw")

    def execute_command(self, command, arguments=None):
        print(json.dumps({"execute": command, "arguments": arguments or {}}), file=self._stream, flush=True)
        for reply in map(json.loads, self._stream):
            if "error" in reply:
                raise RuntimeError(f"{command}: {reply['error']}")
            if "return" in reply:
                return reply["return"]
        raise EOFError(f"QEMU exited during {command}")


class VirtualMachine:
    """Boots the disk images in `directory` on entry. Leaving the context cuts the power."""

    def __init__(self, directory, name):
        self._directory = Path(directory).resolve()
        self._name = name
        self._recording = self._directory / f"{name}.wav"
        self.serial_output = self._directory / f"{name}.serial"

    def __enter__(self):
        # With -icount the guest's clock counts instructions, a billion a second, so real time holds on any host.
        options = f"""
            -nodefaults -display none -m 2G -accel tcg -icount shift=0 -cpu Nehalem
            -kernel base/vmlinuz -initrd base/initrd.img
            -drive file=system.img,format=raw,if=virtio -drive file=payload.img,format=raw,if=virtio,readonly=on
            -device virtio-gpu-pci,xres={SCREEN_WIDTH_PX},yres={SCREEN_HEIGHT_PX} -device virtio-rng-pci
            -audiodev wav,id=audio,path={self._recording.name},out.frequency={SAMPLE_RATE_HZ},out.channels=1
            -device intel-hda -device hda-output,audiodev=audio,mixer=off -serial file:{self.serial_output.name}
            -device virtio-serial -chardev file,id=console,path={self._name}.log -device virtconsole,chardev=console
            -chardev socket,id=agent,path=agent.sock,server=on,wait=off
            -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0 -qmp unix:qmp.sock,server=on,wait=off
        """
        command = ["qemu-system-x86_64", *options.split(), "-append", KERNEL_ARGUMENTS]
        self._process = subprocess.Popen(command, cwd=self._directory)
        try:
            self._monitor = JsonChannel(self._directory / "qmp.sock")
            self._monitor.execute_command("qmp_capabilities")
            self._agent = JsonChannel(self._directory / "agent.sock")
            self.run_shell("mount -o ro /dev/vdb /mnt")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def start_shell(self, script):
        """Start a Bash script as root. Return a function that gives its final status, or None while it runs."""
        arguments = {"path": "/bin/bash", "arg": ["-lec", f"exec 2>&1; {script}"], "capture-output": True}
        process = self._agent.execute_command("guest-exec", arguments)

        def poll_status():
            status = self._agent.execute_command("guest-exec-status", process)
            if not status["exited"]:
                return None
            output = base64.b64decode(status.get("out-data", "")).decode()
            return subprocess.CompletedProcess(script, status.get("exitcode", -1), output)

        return poll_status

    def run_shell(self, script, check=True):
        """Run a Bash script as root, and return its output."""
        result = wait_until(self.start_shell(script), f"exit of {script!r}", timeout=1800)
        if check and result.returncode:
            raise RuntimeError(f"{script!r} exited with {result.returncode}:\n{result.stdout}")
        return result.stdout

    def is_successful(self, script):
        with suppress(RuntimeError):
            self.run_shell(script)
            return True
        return False

    def capture_screen(self):
        """Return the screen as an RGB array."""
        self._monitor.execute_command("screendump", {"filename": "screen.ppm"})
        with Image.open(self._directory / "screen.ppm") as image:
            return np.asarray(image)

    def read_audio(self):
        """Return all that the sound card has played, as mono samples at SAMPLE_RATE_HZ."""
        return np.fromfile(self._recording, "<i2", offset=WAV_HEADER_BYTES) / 32768
