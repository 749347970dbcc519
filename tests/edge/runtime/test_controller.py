"""The controller socket, on an embedded appliance that has no broker."""

import json
import socket
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from lipgate_edge.appliance import Appliance
from lipgate_edge.devices.pacing import PacedSpeaker
from lipgate_edge.runtime.controller import ControllerServer
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.phrases import Phrase, install_phrases
from tests.support.brokers import EventLoopThread, find_free_port
from tests.support.waiting import wait_until


class ControllerHarness:
    def __init__(self, directory):
        self.directory = directory
        self.socket_path = directory / "controller.sock"
        bundle = Bundle("lobby", "appliance", generate_key(), (f"mqtt://127.0.0.1:{find_free_port()}",))
        phrases = [Phrase("up", 8000, b"ab" * 400), Phrase("long", 8000, b"ab" * 800_000)]
        install_phrases(directory, phrases, bundle.key, bundle.name)
        self.appliance = Appliance(bundle, PacedSpeaker(), phrases_directory=directory)
        self.server = ControllerServer(self.socket_path, self.appliance)
        self.server_thread = EventLoopThread(self.server)

    def connect_client(self):
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(60)
        client.connect(str(self.socket_path))
        return client

    def send_requests(self, *requests):
        """Send bytes or JSON objects, half-close as `echo | socat` does, and return all replies and events."""
        lines = [request if isinstance(request, bytes) else json.dumps(request).encode() for request in requests]
        with self.connect_client() as client:
            client.sendall(b"\n".join(lines))
            client.shutdown(socket.SHUT_WR)
            return [json.loads(line) for line in client.makefile("rb")]


@pytest.fixture
def harness():
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` can exceed the length limit of a socket path
        harness = ControllerHarness(Path(directory))
        with harness.server_thread, harness.appliance as appliance:
            loop = harness.server_thread.loop
            appliance.on_event = lambda event: loop.call_soon_threadsafe(harness.server.broadcast_event, event)
            yield harness


def test_phrase_plays_by_name_and_every_client_receives_its_events(harness):
    assert harness.socket_path.stat().st_mode & 0o777 == 0o660
    with harness.connect_client() as observer, closing(observer.makefile("rb")) as observer_input:
        observer.sendall(b'{"status": true}\r\n')
        status = json.loads(observer_input.readline())
        assert status["speaker"] == "ok"
        assert status["gateway"] is False
        assert not {"camera", "microphone"} & set(status)
        reply, *events = harness.send_requests({"say": "up"})
        assert reply == {"ok": True, "id": 1}
        assert [(event["event"], event["id"]) for event in events] == [("started", 1), ("spoke", 1)]
        assert [json.loads(observer_input.readline()) for _ in events] == events


def test_cancel_volume_and_state_requests(harness):
    replies = harness.send_requests({"say": "long"}, {"volume": 0.25}, b"", {"expression": "sad"}, {"cancel": "long"})
    assert [reply.get("cancelled") for reply in replies if reply.get("ok")] == [None, None, None, 1]
    assert (replies[-1]["event"], replies[-1]["reason"]) == ("cut", "cancelled by the controller")
    assert harness.appliance.player.volume == 0.25


def test_invalid_requests_return_errors_and_play_nothing(harness):
    (harness.directory / "down.phrase").write_bytes((harness.directory / "up.phrase").read_bytes())
    for request, expected_error in [
        (b"up", 'such as {"say"'),
        (b'{"say": "\xff"}', "send one of"),
        (b"[" * 4000, "send one of"),
        (b"x" * 5000, "at most 4096 bytes"),
        ({}, "send one of"),
        ({"sey": "up"}, "unknown field `sey`"),
        ({"say": "up", "volume": 1}, "send one of"),
        ({"say": "../up"}, "must be 1 to 32"),
        ({"say": "sideways"}, "no phrase sideways"),
        ({"say": "down"}, "renamed"),
        ({"volume": 11}, "volume"),
        ({"expression": "smug"}, "choose one of neutral"),
    ]:
        (reply,) = harness.send_requests(request)
        assert reply["ok"] is False
        assert expected_error in reply["error"]
    assert harness.appliance.player.pending_streams == []
    assert harness.appliance.get_health()["spoke"] == 0


def test_client_that_does_not_read_is_disconnected(harness):
    large_event = {"event": "started", "caption": "x" * 20_000}
    with harness.connect_client() as client, closing(client.makefile("rb")) as client_input:
        client.sendall(b'{"status": true}\n')
        client_input.readline()
        for _ in range(200):
            harness.server_thread.call_function(harness.server.broadcast_event, large_event)
        assert len(client_input.read()) < 2_000_000
    assert harness.send_requests({"status": True})[0]["ok"]


def test_second_server_cannot_bind_the_socket(harness):
    second_server = ControllerServer(harness.socket_path, harness.appliance)
    with pytest.raises(OSError, match="another appliance is using it"), EventLoopThread(second_server):
        pass
    assert harness.send_requests({"status": True})[0]["ok"]


def test_failure_of_the_poll_loop_mutes_the_appliance(harness):
    appliance = harness.appliance
    appliance.on_event = lambda event: 1 / 0
    appliance.play_phrase("long")
    assert isinstance(wait_until(lambda: appliance.failure, "the poll loop to fail"), ZeroDivisionError)
    assert not appliance.player.pull_samples(160, 8000).any()
    appliance.on_event = lambda event: None
