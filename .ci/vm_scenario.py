"""Installs and operates a panel in the guest that `.ci/vm` prepared. The argument is the directory of its images."""

import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.signal import correlate
from virtual_machine import SAMPLE_RATE_HZ, VirtualMachine, wait_until

from lipgate_models.media import read_audio

GATEWAY_DIRECTORY = "/var/lib/lipgate-gateway"
KEYS = f"{GATEWAY_DIRECTORY}/keys"
GATEWAY = f"lipgate gateway --dir {GATEWAY_DIRECTORY}"
OFFLINE = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels UV_PYTHON_DOWNLOADS_JSON_URL=/mnt/python.json"
INSTALLER = f"{OFFLINE} /mnt/current/deploy/install.sh"
QUICK_INSTALLER = f"{INSTALLER} --venv $(realpath /opt/lipgate/current)"
RELEASED_INSTALLER = "/mnt/released/deploy/install.sh --venv /opt/lipgate/releases/released"
ANNOUNCEMENT = "Welcome. This lift is going up, and the next stop is the fifth floor."
# The guest has one core, which also emulates the GPU.
EDGE_SETTINGS = "s/^#name = .USB Audio./name = 'HDA Intel'/; s/^#fps = 30/fps = 10/"
MOUTH_REGION = np.s_[295:350, 365:435]
MAX_CAVITY_LEVEL = 110
MIN_CAVITY_PIXELS = 250
MIN_MOUTH_OPENINGS = 3
MIN_FACE_COLOURS = 500
SEGMENT_SAMPLES = SAMPLE_RATE_HZ // 10
MIN_SPEECH_RMS = 0.02
MIN_CORRELATION = 0.9
MIN_PLAYED_FRACTION = 0.85

directory = Path(sys.argv[1])
start_time = time.monotonic()


def report_step(description):
    print(f"{time.monotonic() - start_time:5.0f} s  {description}", flush=True)


def correlate_segment(recorded, segment):
    """Return the normalised cross-correlation at the lag where `segment` fits `recorded` best."""
    products = correlate(recorded, segment, "valid")
    energies = correlate(recorded**2, np.ones(len(segment)), "valid")
    return (products / np.sqrt(energies + 1e-6)).max() / np.linalg.norm(segment)


def compute_played_fraction(recorded, expected):
    """Return the fraction of the speech that is in the recording, matched by segment to allow for underruns."""
    segments = expected[: len(expected) // SEGMENT_SAMPLES * SEGMENT_SAMPLES].reshape(-1, SEGMENT_SAMPLES)
    speech_segments = segments[segments.std(axis=1) > MIN_SPEECH_RMS]
    return np.mean([correlate_segment(recorded, segment) > MIN_CORRELATION for segment in speech_segments])


def count_mouth_openings(screens):
    """Count how often the dark inside of the mouth appears."""
    is_open = [(screen[MOUTH_REGION].max(axis=2) < MAX_CAVITY_LEVEL).sum() > MIN_CAVITY_PIXELS for screen in screens]
    return sum(current and not previous for previous, current in pairwise(is_open))


def is_face_visible(machine):
    return len(np.unique(machine.capture_screen().reshape(-1, 3), axis=0)) > MIN_FACE_COLOURS


def wait_for_panel(machine):
    is_joined = "systemctl show --value -p StatusText lipgate-edge | grep -v waiting | grep -q gateway"
    machine.run_shell(f"timeout 120 sh -c 'until {is_joined}; do sleep 1; done'")


def check_announcement(machine, name):
    """Speak through the gateway, and check the screen for a moving mouth and the sound card for the speech."""
    wait_for_panel(machine)
    wait_until(lambda: is_face_visible(machine), "a face on the screen")
    machine.run_shell(f"espeak-ng -w /tmp/speech.wav '{ANNOUNCEMENT}'")
    speech_path = directory / "speech.wav"
    speech_path.write_bytes(bytes.fromhex(machine.run_shell("od -An -v -tx1 /tmp/speech.wav")))
    sample_offset = len(machine.read_audio())
    poll_status = machine.start_shell(f"lipgate say /tmp/speech.wav --to lobby --key {KEYS}/announcer.key")
    screens = []
    while (result := poll_status()) is None:
        screens.append(machine.capture_screen())
        time.sleep(0.3)
    assert result.returncode == 0, result.stdout
    Image.fromarray(min(screens, key=lambda screen: screen[MOUTH_REGION].sum())).save(directory / f"{name}.png")
    opening_count = count_mouth_openings(screens)
    expected, _ = read_audio(speech_path, resample=SAMPLE_RATE_HZ)
    played_fraction = compute_played_fraction(machine.read_audio()[sample_offset:], expected)
    report_step(f"{name}: {opening_count} mouth openings; {played_fraction:.0%} of the speech was recorded")
    assert opening_count >= MIN_MOUTH_OPENINGS
    assert played_fraction >= MIN_PLAYED_FRACTION


def enrol_devices(machine):
    machine.run_shell(f"{GATEWAY} enrol lobby --kind appliance")
    machine.run_shell(f"{GATEWAY} enrol announcer --kind voice --speak-on lobby")


def check_upgrade(machine):
    machine.run_shell(f"{RELEASED_INSTALLER} --gateway --listen --address 127.0.0.1")
    enrol_devices(machine)
    machine.run_shell(f"{RELEASED_INSTALLER} {KEYS}/lobby.key")
    wait_for_panel(machine)
    machine.run_shell(f'systemctl stop lipgate-edge; sed -i "{EDGE_SETTINGS}" /etc/lipgate/edge.toml')
    report_step("version 0.1.0 is installed")
    machine.run_shell(f"mv /opt/staged/* /opt/lipgate/releases; {INSTALLER}")
    assert machine.run_shell("realpath /opt/lipgate/current/bin/python").startswith("/opt/lipgate/python/cpython-3.14")
    assert not machine.is_successful("test -e /etc/mosquitto"), "an existing site must keep its embedded broker"
    check_announcement(machine, "upgraded")
    assert "audio output: vc4hdmi0 at" in machine.run_shell("journalctl -u lipgate-edge")


def check_new_site(machine):
    machine.run_shell("systemctl disable --now lipgate-gateway lipgate-edge")
    machine.run_shell(f"rm -r {GATEWAY_DIRECTORY} /etc/lipgate/edge.key")
    machine.run_shell(
        f"{INSTALLER} --python $(realpath /opt/lipgate/current/bin/python) --gateway --listen --address 127.0.0.1"
    )
    enrol_devices(machine)
    machine.run_shell(f"{QUICK_INSTALLER} {KEYS}/lobby.key")
    check_announcement(machine, "new-site")
    assert "lipgate.lobby" in machine.run_shell("cat /var/log/mosquitto/mosquitto.log")
    machine.run_shell(f"{GATEWAY} enrol late --kind voice --speak-on lobby; sleep 3")
    machine.run_shell(f"espeak-ng --stdout Hello | lipgate say - --to lobby --key {KEYS}/late.key")
    report_step("Mosquitto admits a device that is enrolled while it runs")


def check_serial_node(machine):
    machine.run_shell(f"{GATEWAY} enrol boiler --kind node")
    machine.run_shell("""echo 'serial = "/dev/ttyS0"' >/etc/lipgate/node.toml""")
    machine.run_shell("""echo 'input = "/run/lipgate-node/input"' >>/etc/lipgate/node.toml""")
    machine.run_shell(f"{QUICK_INSTALLER} {KEYS}/boiler.key")
    wait_until(lambda: b"boiler" in machine.serial_output.read_bytes(), "the node's handshake on ttyS0")
    machine.run_shell("systemctl disable --now lipgate-node")
    report_step("the node's unit can open ttyS0")


def check_watchdog(machine):
    wait_for_panel(machine)
    count_restarts = "systemctl show --value -p NRestarts lipgate-edge lipgate-gateway"
    assert machine.run_shell(count_restarts).split() == ["0", "0"]
    machine.run_shell("systemctl kill --signal=STOP lipgate-edge")
    machine.run_shell(f"timeout 60 sh -c 'until {count_restarts} | grep -q 1; do sleep 2; done'; sleep 5")
    report_step("the watchdog restarts a hung appliance")


def check_screen_failure_report(machine):
    machine.run_shell("mkdir /run/hidden; mv /usr/lib/*/libGLESv2.so* /run/hidden; systemctl restart lipgate-edge")
    findings = machine.run_shell("lipgate doctor --timeout 60", check=False)
    assert "FAIL screen" in findings, findings
    report_step("doctor reports a screen that cannot draw")


def run_steps(name, *steps):
    with VirtualMachine(directory, name) as machine:
        report_step(f"{name}: the guest is up")
        try:
            for step in steps:
                step(machine)
        except AssertionError, RuntimeError, TimeoutError:
            print(machine.run_shell("journalctl --no-pager -n 80 -u 'lipgate-*' -u 'mosquitto*'", check=False))
            raise


run_steps("first-boot", check_upgrade, check_new_site, check_serial_node, check_watchdog)
run_steps("after-power-cut", lambda machine: check_announcement(machine, "recovered"), check_screen_failure_report)
report_step("passed")
