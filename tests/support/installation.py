"""A deployed site: Mosquitto, the gateway and appliances as separate processes, and their keys."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.setup import create
from tests.support.brokers import MosquittoBroker
from tests.support.waiting import wait_until


class ServiceProcess:
    """Runs a lipgate command with --json, and collects its decoded output in `lines`."""

    def __init__(self, *arguments, environment=None, python_arguments=("-m", "lipgate")):
        self.lines = []
        self.process = None
        self._command = [sys.executable, *python_arguments, *map(str, arguments), "--json"]
        self._environment = os.environ | (environment or {})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.lines = []
        self.process = subprocess.Popen(self._command, env=self._environment, stdout=subprocess.PIPE)
        self._reader = threading.Thread(target=lambda: self.lines.extend(map(json.loads, self.process.stdout)))
        self._reader.start()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()

    def wait_until(self, condition, description):
        """Return the first true result of `condition`. Fail immediately if the process exits."""

        def check_condition():
            exit_status = self.process.poll()
            assert exit_status is None, f"the service exited with status {exit_status} while waiting for {description}"
            return condition()

        return wait_until(check_condition, description)

    def wait_for_event(self, name, **fields):
        """Return the first event, past or future, that has this name and these fields."""
        expected = {"event": name} | fields

        def find_event():
            return next((line for line in list(self.lines) if expected.items() <= line.items()), None)

        return self.wait_until(find_event, f"the event {expected}")


class Installation:
    """A broker and a gateway, with the appliance `lobby` and the voice service `assistant`, which may speak on it."""

    def __init__(self, path):
        self.path = path
        self.broker = MosquittoBroker()
        self.gateway_directory = create(path / "gateway", brokers=[self.broker.url], web="127.0.0.1:0")
        devices = [
            {"name": "lobby", "kind": "appliance"},
            {"name": "assistant", "kind": "voice", "grants": {"lobby": "urgent"}},
        ]
        call_operation(self.gateway_directory, "enrol", devices=devices, update=False)
        self.appliance_key_path = self.gateway_directory.get_key_path("lobby")
        self.voice_key_path = self.gateway_directory.get_key_path("assistant")
        self.gateway = ServiceProcess("gateway", "--dir", self.gateway_directory.path)
        self.config_path = path / "edge.toml"

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.broker)
            stack.enter_context(self.gateway)
            self.gateway.wait_until(lambda: self.gateway.lines, "the gateway to start")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def create_edge_service(self, settings, **options):
        """Write `settings` (TOML) to `config_path`, and return a `ServiceProcess` for `lobby`, not yet started."""
        self.config_path.write_text(f"key = {json.dumps(str(self.appliance_key_path))}\n{settings}")
        return ServiceProcess("edge", "--config", self.config_path, **options)
