"""The embedded broker: delivery, access control and resource limits."""

import random
import socket
import threading
from contextlib import closing

import paho.mqtt.client as paho
import pytest

from lipgate_gateway.mqtt.amqtt_adapter import MAX_MQTT_PACKET_BYTES, MAX_UNRELEASED_MESSAGES
from lipgate_link.transports.mqtt import MqttClient
from tests.support.brokers import BROKER_TYPES, EmbeddedTestBroker, RecordingMqttClient
from tests.support.waiting import wait_until


class PerUserTopics:
    """Lets `admin` use any topic, and every other user only `from/USERNAME`."""

    def check_password(self, username, password):
        return password == f"{username}'s secret"

    def is_topic_allowed(self, username, topic, is_publish):
        return username == "admin" or topic == f"from/{username}"


def create_client(broker, username, *filters, **options):
    return RecordingMqttClient(broker.port, *filters, username=username, password=f"{username}'s secret", **options)


@pytest.mark.parametrize("broker_type", BROKER_TYPES)
def test_burst_arrives_in_order_when_publisher_disconnects_immediately(broker_type):
    sent = [b"%d" % index for index in range(300)]
    with broker_type() as broker, RecordingMqttClient(broker.port, "a/+") as subscriber:
        with RecordingMqttClient(broker.port) as publisher:
            for payload in sent:
                publisher.paho.publish("a/b", payload)
        wait_until(lambda: len(subscriber.messages) == len(sent), "the whole burst")
        assert subscriber.get_payloads("a/b") == sent


def test_passwords_and_topic_permissions_are_enforced(caplog):
    with EmbeddedTestBroker(PerUserTopics()) as broker, create_client(broker, "admin", "#") as admin:
        with (
            RecordingMqttClient(broker.port) as anonymous,
            RecordingMqttClient(broker.port, username="admin", password="guess") as wrong_password,
        ):
            assert not anonymous.is_accepted and not wrong_password.is_accepted
        with create_client(broker, "alice", "#", "from/alice") as alice:
            alice.publish("from/bob", b"forged", qos=1)
            admin.publish("from/admin", b"private", qos=1)
            alice.publish("from/alice", b"own", qos=1)
            wait_until(
                lambda: admin.get_payloads("from/alice") and alice.get_payloads("from/alice"), "the permitted message"
            )
            assert admin.get_payloads("from/bob") == [] and alice.get_payloads("#") == [b"own"]
    assert "username or password is wrong" in caplog.text and "alice may not read #" in caplog.text


def test_new_client_receives_only_its_own_retained_messages():
    with EmbeddedTestBroker(PerUserTopics()) as broker, create_client(broker, "admin", "#") as admin:
        admin.publish("private", b"private", qos=1, retain=True)
        admin.publish("from/alice", b"hers", qos=1, retain=True)
        wait_until(lambda: len(admin.messages) == 2, "both retained messages")
        with create_client(broker, "alice", "from/alice") as alice:
            assert wait_until(lambda: alice.get_payloads("#"), "the user's retained message") == [b"hers"]


def test_will_requires_publish_permission(caplog):
    with EmbeddedTestBroker(PerUserTopics()) as broker:
        alice = create_client(broker, "alice")
        alice.paho.will_set("from/bob", b"forged")
        with alice:
            assert not alice.is_accepted
    assert "alice may not write its will to from/bob" in caplog.text


def test_mqtt_5_client_is_refused_for_its_version_and_the_fix_is_logged_once(caplog):
    with EmbeddedTestBroker(PerUserTopics()) as broker:
        for _ in range(2):
            with create_client(broker, "alice", protocol=paho.MQTTv5) as client:
                assert client.connect_reason == "Unsupported protocol version"
    [message] = caplog.messages
    assert "protocol level 5" in message and "mosquitto = true" in message


def test_duplicate_client_id_of_another_user_does_not_disconnect_the_owner():
    with EmbeddedTestBroker(PerUserTopics()) as broker, create_client(broker, "admin", "#", client_id="same") as admin:
        with RecordingMqttClient(broker.port, client_id="same") as unauthenticated:
            assert not unauthenticated.is_accepted
        with create_client(broker, "alice", client_id="same") as alice:
            alice.publish("from/alice", b"hello")
            assert wait_until(lambda: admin.get_payloads("#"), "the message") == [b"hello"]


def test_reconnecting_client_replaces_its_old_connection():
    with EmbeddedTestBroker() as broker, RecordingMqttClient(broker.port, "a", client_id="same") as old_client:
        with RecordingMqttClient(broker.port, "a", client_id="same") as new_client:
            new_client.publish("a", b"hello")
            assert wait_until(lambda: new_client.get_payloads("a"), "the message") == [b"hello"]
        assert old_client.messages == []


@pytest.mark.parametrize("first_bytes", [b"\x10\xff\xff\xff\x7f", b"\x10\x03abc", b"\x30\x00", b"\x10\x00"])
def test_malformed_or_oversized_first_packet_closes_the_connection(first_bytes, caplog):
    with EmbeddedTestBroker() as broker, socket.create_connection((broker.host, broker.port), 60) as connection:
        connection.sendall(first_bytes)
        assert connection.recv(10) == b""
    assert not caplog.records


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_oversized_message_is_acknowledged_and_discarded_without_a_disconnect(qos, caplog):
    with (
        EmbeddedTestBroker() as broker,
        RecordingMqttClient(broker.port, "#") as subscriber,
        RecordingMqttClient(broker.port) as publisher,
    ):
        message = publisher.paho.publish("bridge/devices", bytes(MAX_MQTT_PACKET_BYTES + 1), qos, retain=True)
        wait_until(message.is_published, "the acknowledgement")
        publisher.publish("a", b"small")
        assert wait_until(lambda: subscriber.get_payloads("#"), "the small message") == [b"small"]
    assert "on bridge/devices, over the embedded broker's limit" in caplog.text


@pytest.mark.parametrize("broker_type", BROKER_TYPES)
def test_backlog_of_mixed_sizes_is_received_in_order(broker_type):
    def on_message(topic, payload):
        all_sent.wait(60)
        received.append((topic, payload))

    rng = random.Random(1)
    received = []
    all_sent = threading.Event()
    sizes = [0, 1, 60, *range(120, 130), 5000, *range(16375, 16385), 70_000]
    sent = [(rng.choice(["a/b", "a/é"]), b"\x30" * rng.choice(sizes)) for _ in range(300)]
    with (
        broker_type() as broker,
        closing(MqttClient([broker.url], ["a/+"], on_message, max_payload_bytes=70_000, keepalive=60)) as subscriber,
    ):
        subscriber.start()
        assert subscriber.connected.wait(60)
        with RecordingMqttClient(broker.port) as publisher:
            for message in sent:
                publisher.publish(*message)
            all_sent.set()
            wait_until(lambda: len(received) == len(sent), "the whole backlog")
    assert received == sent


def connect_raw_socket(broker, keepalive):
    """Connect without a client library, with the will "gone" on the topic "a"."""
    connection = socket.create_connection((broker.host, broker.port), 60)
    connection.sendall(b"\x10\x16\0\4MQTT\4\6\0%c\0\1x\0\1a\0\4gone" % keepalive)
    assert connection.recv(4) == b"\x20\2\0\0"
    return connection


def test_idle_client_is_disconnected_and_its_will_is_published():
    with (
        EmbeddedTestBroker() as broker,
        RecordingMqttClient(broker.port, "a") as subscriber,
        connect_raw_socket(broker, keepalive=1) as connection,
    ):
        assert connection.recv(1) == b""
        assert wait_until(lambda: subscriber.get_payloads("a"), "the will") == [b"gone"]


def test_session_is_released_after_publish_to_invalid_topic():
    with EmbeddedTestBroker() as broker, connect_raw_socket(broker, keepalive=0) as connection:
        connection.sendall(b"\x30\4\0\2$a")
        assert connection.recv(1) == b""
        wait_until(lambda: not broker._loop_thread.service._broker.sessions, "the session to be released")


def test_client_that_never_releases_qos_2_messages_is_disconnected():
    with EmbeddedTestBroker() as broker, connect_raw_socket(broker, keepalive=0) as connection:
        for packet_id in range(1, 2 * MAX_UNRELEASED_MESSAGES):
            connection.sendall(b"\x34\5\0\1a" + packet_id.to_bytes(2, "big"))
            if not connection.recv(4):
                break
        assert MAX_UNRELEASED_MESSAGES < packet_id < MAX_UNRELEASED_MESSAGES + 5
