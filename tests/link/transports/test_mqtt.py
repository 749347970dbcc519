import datetime
import gc
import os
import resource
import socket
import subprocess
import tracemalloc
from contextlib import ExitStack, closing, contextmanager, suppress
from types import FunctionType

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lipgate_errors import InputError
from lipgate_link.protocol.header import MAX_PACKET_BYTES
from lipgate_link.transports.mqtt import MqttClient
from tests.support.brokers import BROKER_TYPES, MosquittoBroker, RecordingMqttClient, find_free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until

TIMEOUT_S = 60
CONNACK = b"\x20\2\0\0"
SUBACK = b"\x90\3\0\1\0"


@contextmanager
def run_client(broker_urls, on_message=None, **options):
    """Yield a started client that is subscribed to `t/+`, and the list of payloads that it receives."""
    received = []
    on_message = on_message or (lambda _topic, payload: received.append(payload))
    with closing(MqttClient(broker_urls, ["t/+"], on_message, **options)) as client:
        client.start()
        yield client, received


@contextmanager
def open_fake_broker():
    """Yield a listening socket and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_S)
        yield server, f"mqtt://127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def accept_client(server):
    """Acknowledge a client's login and subscription, and yield its socket."""
    connection, _ = server.accept()
    with connection:
        for reply in CONNACK, SUBACK:
            connection.recv(1000)
            connection.sendall(reply)
        yield connection


@contextmanager
def disable_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_message_round_trips(client, received):
    assert client.connected.wait(TIMEOUT_S)
    expected = [*received, b"echo"]
    assert client.publish("t/a", b"echo")
    wait_until(lambda: len(received) >= len(expected), "the published message")
    assert received == expected


def write_certificate(directory, host):
    """Write a self-signed `cert` and its `key`, and return the certificate as PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={host}")
    now = datetime.datetime.now(datetime.UTC)
    one_day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - one_day, now + one_day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (directory / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (directory / "cert").write_bytes(certificate.public_bytes(pem))
    return (directory / "cert").read_text()


@pytest.mark.parametrize("broker_type", BROKER_TYPES)
def test_retained_and_oversized_messages_are_discarded(broker_type):
    with broker_type() as broker, RecordingMqttClient(broker.port) as publisher:
        publisher.publish("t/a", b"stale", qos=1, retain=True)
        with run_client([broker.url]) as (client, received):
            assert client.connected.wait(TIMEOUT_S)
            for payload in bytes(MAX_PACKET_BYTES + 1), b"live":
                publisher.publish("t/a", payload, qos=1)
            assert wait_until(lambda: received, "a message") == [b"live"]


def test_client_fails_over_resubscribes_and_fails_back():
    connection_states = []
    with MosquittoBroker() as first, MosquittoBroker() as second:
        broker_urls = [f"mqtt://127.0.0.1:{find_free_port()}", first.url, second.url]
        with run_client(broker_urls, on_connection=connection_states.append) as (client, received):
            for broker in first, second, first:
                wait_until(lambda url=broker.url: client.broker_url == url, f"a connection to {broker.url}")
                assert_message_round_trips(client, received)
                broker.stop()
                wait_until(lambda url=broker.url: client.broker_url != url, f"disconnection from {broker.url}")
                if broker is second:
                    assert not client.publish("t/a", b"late")
                    first.start()
    assert connection_states[:5] == [True, False, True, False, True]
    assert received == [b"echo"] * 3


def test_later_subscription_is_acknowledged_and_receives_messages():
    with MosquittoBroker() as broker, run_client([broker.url]) as (client, received):
        assert client.connected.wait(TIMEOUT_S)
        client.subscribe("later")
        wait_until(lambda: not client.is_subscribing, "the subscription")
        client.publish("later", b"echo")
        assert wait_until(lambda: received, "a message") == [b"echo"]


def test_handler_exception_does_not_end_connection(caplog):
    results = []

    def invert_length(_topic, payload):
        results.append(1 / len(payload))

    with MosquittoBroker() as broker, run_client([broker.url], invert_length) as (client, _):
        assert client.connected.wait(TIMEOUT_S)
        client.publish("t/a", b"")
        client.publish("t/a", b"x")
        assert wait_until(lambda: results, "the second message") == [1]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    "invalid_packet",
    [
        pytest.param(b"\x90\x03\0\1\x7f", id="SUBACK reason"),
        pytest.param(b"\x30\x01\0", id="truncated PUBLISH"),
        pytest.param(b"\x30\x03\0\1\xff", id="topic encoding"),
        pytest.param(b"\x34\x07\0\3t/a\0\1", id="QoS 2"),
        pytest.param(b"\x30\xff\xff\xff\xff\1", id="length field"),
        pytest.param(b"\x90\xff\xff\xff\x7f", id="oversized SUBACK"),
    ],
)
def test_protocol_violation_causes_failover(invalid_packet):
    with (
        open_fake_broker() as (faulty_server, faulty_url),
        open_fake_broker() as (spare_server, spare_url),
        run_client([faulty_url, spare_url], keepalive=600) as (client, _),
        accept_client(faulty_server) as connection,
    ):
        assert client.connected.wait(TIMEOUT_S)
        connection.sendall(invalid_packet)
        spare_server.accept()[0].close()
        assert not client.connected.is_set()


def test_messages_are_reassembled_from_single_bytes():
    long_payload = bytes(range(200))
    stream = b"\x30\xcd\x01\0\3t/a" + long_payload + b"\x32\x0a\0\3t/a\0\1one" + b"\x30\x05\0\3t/a"
    with (
        open_fake_broker() as (server, url),
        run_client([url], keepalive=600) as (_, received),
        accept_client(server) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in stream:
            connection.sendall(bytes([byte]))
        expected = [long_payload, b"one", b""]
        wait_until(lambda: len(received) >= len(expected), "all three messages")
        assert received == expected


def test_huge_message_is_discarded_without_being_buffered(request):
    with (
        open_fake_broker() as (server, url),
        run_client([url], keepalive=600) as (_, received),
        accept_client(server) as connection,
    ):
        tracemalloc.start()
        request.addfinalizer(tracemalloc.stop)
        connection.sendall(b"\x30\x85\x80\x80\x10\0\3t/a")  # announces a payload of 32 MB
        for _ in range(512):
            connection.sendall(bytes(1 << 16))
        connection.sendall(b"\x30\x09\0\3t/anext")
        assert wait_until(lambda: received, "the next message") == [b"next"]
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 8e6


def test_client_connects_with_over_1024_open_files():
    """A gateway has this many when its embedded broker serves a fleet."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with MosquittoBroker() as broker, ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
        for _ in range(1024):
            stack.enter_context(socket.socket())
        client, received = stack.enter_context(run_client([broker.url]))
        assert_message_round_trips(client, received)


def test_closed_connection_releases_descriptors_without_garbage_collection():
    with MosquittoBroker() as broker, disable_garbage_collection():
        initial_count = len(os.listdir("/dev/fd"))
        for _ in range(10):
            with run_client([broker.url]) as (client, _):
                assert client.connected.wait(TIMEOUT_S)
        wait_until(lambda: len(os.listdir("/dev/fd")) <= initial_count, "the descriptors to be closed")


def test_messages_create_no_reference_cycles():
    """The gateway seldom runs the garbage collector."""

    def count_paho_functions():
        return sum(type(item) is FunctionType and "paho" in str(item.__module__) for item in gc.get_objects())

    with MosquittoBroker() as broker, run_client([broker.url]) as (client, received):
        assert client.connected.wait(TIMEOUT_S)
        with disable_garbage_collection():
            initial_count = count_paho_functions()
            for _ in range(10):
                assert_message_round_trips(client, received)
            assert count_paho_functions() <= initial_count


def test_tls_and_login_failures_name_their_cause(tmp_path):
    wrong_ca = write_certificate(tmp_path, "localhost")
    ca = write_certificate(tmp_path, "localhost")
    subprocess.run(
        [require_program("mosquitto_passwd"), "-c", "-b", tmp_path / "logins", "lobby", "secret"], check=True
    )
    config = "listener {port} 127.0.0.1\n"
    config += f"certfile {tmp_path}/cert\nkeyfile {tmp_path}/key\npassword_file {tmp_path}/logins\n"
    with MosquittoBroker(config) as broker:
        for host, trusted_ca, password, expected in [
            ("localhost", wrong_ca, "secret", "certificate verify failed"),
            ("127.0.0.1", ca, "secret", "mismatch"),
            ("localhost", ca, "wrong", "refused the login"),
        ]:
            url = f"mqtts://{host}:{broker.port}"
            with run_client([url], ca=trusted_ca, username="lobby", password=password) as (client, _):
                wait_until(lambda expected=expected: expected in client.error_message, f"the error {expected!r}")
                assert not client.connected.is_set()
        url = f"mqtts://localhost:{broker.port}"
        with run_client([url], ca=ca, username="lobby", password="secret") as (client, received):
            assert_message_round_trips(client, received)


def test_invalid_ca_is_rejected():
    with pytest.raises(InputError, match="PEM"):
        MqttClient(["mqtts://localhost"], [], print, ca="not a certificate")


def test_client_disconnects_from_broker_that_sends_but_does_not_read():
    with (
        open_fake_broker() as (server, url),
        run_client([url], keepalive=1) as (client, _),
        accept_client(server) as connection,
    ):
        assert client.connected.wait(TIMEOUT_S)
        client.publish("t/a", bytes(30_000_000))

        def send_and_check_disconnected():
            with suppress(OSError):
                connection.sendall(b"\x30\4\0\1tx")
            return not client.connected.is_set()

        wait_until(send_and_check_disconnected, "the client to disconnect")
