"""`lipgate demo`, end to end. The scenario runs in real time, so the headless demo runs beside the interactive one.

The tests share both processes and run in order: under pytest-xdist they must stay on one worker.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from playwright.sync_api import expect

from lipgate_link.protocol.reasons import ReasonCode
from tests.support.browser import (
    DESKTOP_VIEWPORT,
    PHONE_VIEWPORT,
    SIDEWAYS_PHONE_VIEWPORT,
    SMALL_WINDOW_VIEWPORT,
    fits_viewport_width,
    launch_chromium,
    open_page,
)
from tests.support.speech import encode_wav, load_speech
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.timeout(600), pytest.mark.xdist_group("demo")]

MAX_SPEECH_ATTEMPTS = 3
DISTRUSTED_LABEL_PATTERN = re.compile("n14, (suspect|quarantined), compromised")
STALL_REASON_CODES = (ReasonCode.LEASE_EXPIRED, ReasonCode.DELAYED, ReasonCode.CONNECTION_LOST, ReasonCode.OFFLINE)
IS_CAPTION_SHOWN_SCRIPT = """() => {
    const {data} = document.getElementById("face").getContext("2d").getImageData(280, 440, 1, 80);
    const isGrey = (offset) => data[offset + 2] < 90 && data[offset + 2] - data[offset] < 30;
    return Array.from({length: 80}, (_, row) => isGrey(4 * row)).filter(Boolean).length > 20;
}"""
DROP_FILE_SCRIPT = """(bytes) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "mine.wav"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


class InteractiveDemo(NamedTuple):
    process: subprocess.Popen
    url: str
    temporary_directory: Path

    def send_request(self, path, body=None):
        """Return the status code and the JSON body of the response."""
        origin, token = self.url.split("/?token=")
        request = urllib.request.Request(f"{origin}{path}", body, {"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.urlopen(request) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def fetch_json(self, path, body=None):
        _, response_body = self.send_request(path, body)
        return response_body

    def get_speech_records(self, sender_name):
        """Return the audit records of a sender's streams, newest first."""
        return self.fetch_json(f"/api/log?kinds=speech&subject={sender_name}")


@contextmanager
def start_demo(temporary_directory, *options):
    with subprocess.Popen(
        [sys.executable, "-m", "lipgate", "demo", *options],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module", autouse=True)
def headless_process(tmp_path_factory):
    with start_demo(tmp_path_factory.mktemp("headless"), "--headless", "--json") as process:
        yield process


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("interactive")
    with start_demo(temporary_directory) as process:
        first_line = process.stdout.readline()
        assert first_line.startswith("Open http://127.0.0.1:"), process.communicate()[1]
        yield InteractiveDemo(process, first_line.split()[1], temporary_directory)


@pytest.fixture(scope="module")
def page(demo):
    """The demo's page, after the scenario has finished."""
    with launch_chromium() as browser, open_page(browser, demo.url) as page:
        page.get_by_role("button", name="Turn the sound on").click()
        expect(page.get_by_role("button", name="Mute")).to_be_visible()
        wait_until(lambda: page.wait_for_timeout(100) or page.evaluate(IS_CAPTION_SHOWN_SCRIPT), "a caption", 120)
        expect(page.locator("#restart")).to_be_visible(timeout=300_000)
        yield page


def play_visitor_speech(demo, send_audio):
    """Return the audit details of the stream that `send_audio` starts. Retry only if a machine stall ended it."""
    for _ in range(MAX_SPEECH_ATTEMPTS):
        previous_count = len(demo.get_speech_records("visitor"))
        send_audio()
        wait_until(
            lambda count=previous_count: len(demo.get_speech_records("visitor")) > count, "the visitor's stream to end"
        )
        detail = demo.get_speech_records("visitor")[0]["detail"]
        if detail["reason_code"] not in STALL_REASON_CODES:
            break
    return detail


def test_scenario_waits_for_an_authenticated_visitor(demo):
    state = demo.fetch_json("/demo/state")
    assert (state["scenarioState"], state["streams"], len(state["nodes"])) == ("waiting", [], 20)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(demo.url.split("?")[0] + "demo/state")


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        pytest.param("/demo/audio", b"", "empty", id="empty file"),
        pytest.param("/demo/audio", b"not audio at all" * 100, "the audio", id="not audio"),
        pytest.param("/demo/audio", encode_wav(np.zeros(61 * 8000), 8000), "longer than 60 s", id="too long"),
        pytest.param("/demo/compromise", b'{"name": "nobody"}', "nobody", id="unknown node"),
        pytest.param("/demo/compromise", b'{"name": "n01", "attack": "magic"}', "magic", id="unknown attack"),
        pytest.param("/demo/restore", b'{"name": "controller"}', "no node", id="not a node"),
        pytest.param("/demo/microphone?rate=5", None, "rate", id="invalid sample rate"),
    ],
)
def test_invalid_request_is_rejected_with_its_cause(demo, path, body, expected_message):
    status, response_body = demo.send_request(path, body)
    assert status == 400
    assert expected_message in response_body["error"]


def test_page_plays_the_scenario_with_frames_and_audio(page):
    assert page.locator("#steps li.done").count() == 6, page.locator("#step-description").inner_text()
    evidence_by_step = {"forgery": "forged: wrong key", "replay": "replayed", "detected": "neighbours hear it"}
    for step_title, evidence in evidence_by_step.items():
        page.locator("#steps").get_by_role("button", name=step_title).click()
        expect(page.locator(".evidence")).to_contain_text(evidence)
    expect(page.locator(".node.quarantined.tagged")).to_have_count(1)
    expect(page.locator(".node")).to_have_count(20)
    assert page.locator(".accusation").count() >= 3
    assert page.evaluate("face.frameCount") > 20
    assert page.evaluate("face.playedSeconds") > 1


@pytest.mark.parametrize("viewport", [SMALL_WINDOW_VIEWPORT, PHONE_VIEWPORT, SIDEWAYS_PHONE_VIEWPORT], ids=str)
def test_face_and_scenario_are_in_view_together(page, viewport):
    page.set_viewport_size(viewport)
    page.evaluate("scrollTo(0, 0)")
    assert fits_viewport_width(page)
    for selector in "#face", "#steps", "#step-description", "#pause":
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size(DESKTOP_VIEWPORT)


def test_click_compromises_a_node_and_the_gateway_detects_it(page, demo):
    page.locator("[data-name=n14] .marker").click()
    expect(page.locator("[data-name=n14]")).to_have_attribute("aria-label", DISTRUSTED_LABEL_PATTERN)
    expect(page.locator("#verdicts")).to_contain_text("neighbours hear it")
    assert demo.get_speech_records("n14")[0]["event"] != "played"
    page.locator("[data-name=n14] .marker").click()
    expect(page.locator("[data-name=n14]:not(.tagged, .suspect, .quarantined)")).to_be_visible()
    demo.send_request("/demo/restore", b'{"name": "n14"}')
    assert "still learning" in demo.fetch_json("/demo/compromise", b'{"name": "n14"}')["error"]


def test_dropped_file_passes_through_the_gateway(page, demo):
    wav_bytes = encode_wav(load_speech("welcome", 8000)[:4000], 8000)
    detail = play_visitor_speech(demo, lambda: page.evaluate(DROP_FILE_SCRIPT, list(wav_bytes)))
    assert (detail["result"], detail["seconds"]) == ("played", pytest.approx(0.5, abs=0.01))
    page.locator("#file").set_input_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words " * 99})
    expect(page.locator(".toast.error")).to_contain_text("notes.txt: ")


def test_upload_can_be_stopped(page, demo):
    wav_bytes = encode_wav(np.zeros(50 * 8000), 8000)

    def upload_and_stop():
        page.locator("#file").set_input_files({"name": "long.wav", "mimeType": "audio/wav", "buffer": wav_bytes})
        expect(page.locator("#sender-status")).to_have_text("You")
        page.evaluate("document.querySelector('#choose-file.danger')?.click()")

    assert play_visitor_speech(demo, upload_and_stop)["reason_code"] == ReasonCode.CANCELLED
    expect(page.get_by_role("button", name="Choose or drop audio")).to_be_visible()


def test_microphone_passes_through_the_gateway(page, demo):
    def stream_microphone():
        page.get_by_role("button", name="Use the microphone").click()
        expect(page.locator(".toast:not(.error)")).to_contain_text("Talk")
        page.wait_for_timeout(1000)
        page.evaluate("document.querySelector('#microphone.danger')?.click()")
        expect(page.get_by_role("button", name="Use the microphone")).to_be_visible()

    detail = play_visitor_speech(demo, stream_microphone)
    assert detail["result"] == "played"
    assert detail["seconds"] > 0.05
    expect(page.get_by_role("button", name="Mute")).to_be_visible()


def test_dashboard_shows_the_evidence(page, demo):
    with open_page(page.context.browser, demo.url.replace("/?", "/operator?")) as dashboard:
        dashboard.locator("#map .node.quarantined .marker").click()
        device_panel = dashboard.locator("#device")
        expect(device_panel.locator(".reasons")).to_contain_text("neighbours hear it")
        expect(device_panel.locator(".chips")).to_contain_text("✓ rate")
        expect(device_panel.locator("figure").first).to_contain_text("humidity")
        device_panel.locator("summary").first.click()
        assert device_panel.locator("details[open]").get_by_text("accuses").count() >= 3
        assert dashboard.locator(".accusation").count() >= 3


def test_last_card_is_replaced_when_its_node_is_released(page, demo):
    name = demo.fetch_json("/demo/state")["target"]
    page.locator("#steps button").last.click()
    expect(page.locator("#step-description")).to_contain_text(f"{name} is quarantined")
    demo.send_request("/api/release", json.dumps({"name": name}).encode())
    expect(page.locator("#step-description")).to_have_text(f"{name} has since been released.")


def test_announcements_continue_and_the_scenario_can_be_restarted(page, demo):
    previous_count = len(demo.get_speech_records("controller"))

    def has_new_announcement():
        is_playing = demo.fetch_json("/demo/state")["activeSender"] == "controller"
        return is_playing or len(demo.get_speech_records("controller")) > previous_count

    wait_until(has_new_announcement, "a floor announcement")
    page.get_by_role("button", name="Restart the scenario").click()
    expect(page.locator("#steps li").last).to_have_class("waiting refused")
    expect(page.locator(".node.tagged")).to_have_count(0)


def test_pause_silences_the_panel_until_it_is_resumed(page):
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#panel-status")).to_have_text("Waiting")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#panel-status")).to_have_text("Speaking")


def test_sigint_shuts_down_cleanly(page, demo):
    broker_url = demo.fetch_json("/api/status")["brokers"][0]
    os.killpg(demo.process.pid, signal.SIGINT)  # as a terminal does
    _, stderr = demo.process.communicate(timeout=120)
    assert (demo.process.returncode, os.listdir(demo.temporary_directory)) == (0, [])
    assert "Traceback" not in stderr
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(broker_url.rpartition(":")[2])))
    expect(page.locator("#error-banner")).to_contain_text("The demo does not answer")
    expect(page.locator("#error-banner")).to_be_visible()


def test_headless_demo_prints_its_report(headless_process):
    stdout, stderr = headless_process.communicate(timeout=300)
    assert headless_process.returncode == 0, stderr
    report = json.loads(stdout)
    assert list(report) == ["frames", "compromised", "quarantined", "streams"]
    assert report["frames"] > 50
    [node_name] = report["compromised"]
    assert report["quarantined"] == [node_name]
    assert all(list(stream) == ["source", "outcome", "reason"] for stream in report["streams"])
    expected_prefixes = [
        "controller played",
        "controller refused forged",
        "controller refused replayed",
        f"{node_name} cut {node_name} is",
        f"{node_name} refused {node_name} is quarantined",
    ]
    remaining_streams = (" ".join(stream.values()) for stream in report["streams"])  # an iterator, to check the order
    for prefix in expected_prefixes:
        assert any(stream.startswith(prefix) for stream in remaining_streams), prefix
