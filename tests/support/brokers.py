"""Real MQTT brokers on free loopback ports, and a client that records what it receives.

A broker is a context manager with `host`, `port` and `url`. After `stop()`, `start()` reuses the port. A test whose
broker program is not installed is skipped.
"""

import asyncio
import getpass
import queue
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import paho.mqtt.client as paho

from tests.support.programs import require_program
from tests.support.waiting import wait_until

LOOPBACK_HOST = "127.0.0.1"
REPLY_TIMEOUT_S = 60
COROUTINE_TIMEOUT_S = 120


def find_free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK_HOST, 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK_HOST, port)) == 0


class EventLoopThread:
    """Keeps the async context manager `service` entered, on an event loop in another thread."""

    def __init__(self, service):
        self.service = service

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.run_coroutine(self.service.__aenter__())
        except BaseException:
            self._stop_loop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.run_coroutine(self.service.__aexit__(None, None, None))
        finally:
            self._stop_loop()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(COROUTINE_TIMEOUT_S)

    def call_function(self, function, *args, **kwargs):
        """Call a synchronous function on the loop's thread, and return its result."""

        async def call_on_loop():
            return function(*args, **kwargs)

        return self.run_coroutine(call_on_loop())

    def _stop_loop(self):
        async def cancel_other_tasks():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.run_coroutine(cancel_other_tasks())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class _LoopbackBroker:
    host = LOOPBACK_HOST

    @property
    def url(self):
        return f"mqtt://{self.host}:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class EmbeddedTestBroker(_LoopbackBroker):
    """The gateway's embedded broker, on a thread of its own."""

    def __init__(self, access_control=None):
        self.port = 0
        self._access_control = access_control
        self._loop_thread = None

    def start(self):
        from lipgate_gateway.mqtt.embedded_broker import EmbeddedBroker

        broker = EmbeddedBroker(f"{self.host}:{self.port}", self._access_control)
        self._loop_thread = EventLoopThread(broker).__enter__()
        self.port = broker.port

    def stop(self):
        if self._loop_thread:
            self._loop_thread.__exit__()
            self._loop_thread = None


class MosquittoBroker(_LoopbackBroker):
    """`config` is the text of mosquitto.conf, with the placeholder `{port}`."""

    ANONYMOUS_CONFIG = "listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"

    def __init__(self, config=ANONYMOUS_CONFIG, port=None):
        self._executable = require_program("mosquitto")
        self._config = config
        self.port = port or find_free_port()
        self.process = None

    def start(self):
        with tempfile.TemporaryDirectory() as directory:
            config_path = Path(directory, "mosquitto.conf")
            config_path.write_text(f"user {getpass.getuser()}\n" + self._config.replace("{port}", str(self.port)))
            self.process = subprocess.Popen([self._executable, "-c", config_path], stderr=subprocess.DEVNULL)
            wait_until(lambda: is_listening(self.port) or self.process.poll() is not None, "Mosquitto to listen")
            assert self.process.poll() is None, f"Mosquitto exited with status {self.process.returncode}"

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None


BROKER_TYPES = [EmbeddedTestBroker, MosquittoBroker]


class RecordingMqttClient:
    """A plain paho client that connects and subscribes on entry. `is_accepted` is the result of its login."""

    def __init__(
        self, port, *topic_filters, username=None, password=None, ca=None, client_id="", protocol=paho.MQTTv311
    ):
        self.messages = []
        self._replies = queue.Queue()
        self._port = port
        self._topic_filters = topic_filters
        self.paho = paho.Client(
            paho.CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False
        )
        self.paho.username_pw_set(username, password)
        if ca:
            self.paho.tls_set(str(ca))
        self.paho.on_connect = lambda _client, _userdata, _flags, reason, _properties: self._replies.put(reason)
        self.paho.on_subscribe = lambda _client, _userdata, _id, reasons, _properties: self._replies.put(reasons)
        self.paho.on_message = lambda _client, _userdata, message: self.messages.append(message)

    def __enter__(self):
        self.paho.connect(LOOPBACK_HOST, self._port)
        self.paho.loop_start()
        self.connect_reason = self._replies.get(timeout=REPLY_TIMEOUT_S)
        self.is_accepted = not self.connect_reason.is_failure
        if self.is_accepted and self._topic_filters:
            self.paho.subscribe([(topic_filter, 0) for topic_filter in self._topic_filters])
            self._replies.get(timeout=REPLY_TIMEOUT_S)
        return self

    def __exit__(self, *_):
        self.paho.disconnect()
        self.paho.loop_stop()

    def publish(self, topic, payload, qos=0, retain=False):
        self.paho.publish(topic, payload, qos, retain).wait_for_publish(REPLY_TIMEOUT_S)

    def get_payloads(self, topic_filter):
        """Return the payloads received so far on the topics that match `topic_filter`."""
        messages = list(self.messages)
        return [message.payload for message in messages if paho.topic_matches_sub(topic_filter, message.topic)]


class NatsCluster:
    """Three servers that use deploy/nats/cluster.conf. `urls` are their MQTT listeners."""

    CONFIG_PATH = Path(__file__).parents[2] / "deploy/nats/cluster.conf"
    SERVER_COUNT = 3
    LISTENERS = ("MQTT", "CLIENTS", "CLUSTER")

    def __init__(self, directory):
        self._executable = require_program("nats-server")
        self._directory = Path(directory)
        free_ports = set()
        while len(free_ports) < self.SERVER_COUNT * len(self.LISTENERS):
            free_ports.add(find_free_port())
        self._addresses = [
            {listener: f"{LOOPBACK_HOST}:{free_ports.pop()}" for listener in self.LISTENERS}
            for _ in range(self.SERVER_COUNT)
        ]
        self.urls = [f"mqtt://{addresses['MQTT']}" for addresses in self._addresses]
        self._processes = {}

    def start_server(self, index):
        environment = {"NAME": f"server{index}", "STORE": f'"{self._directory / str(index)}"'}
        for listener, address in self._addresses[index].items():
            environment[listener] = f'"{address}"'
        for number, addresses in enumerate(self._addresses, 1):
            environment[f"ROUTE_{number}"] = f'"nats://{addresses["CLUSTER"]}"'
        command = [self._executable, "-c", self.CONFIG_PATH]
        self._processes[index] = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)

    def kill_server(self, index):
        process = self._processes.pop(index)
        process.kill()
        process.wait()

    def __enter__(self):
        for index in range(self.SERVER_COUNT):
            self.start_server(index)
        return self

    def __exit__(self, *_):
        for index in list(self._processes):
            self.kill_server(index)
