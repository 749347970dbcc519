"""Gateways on Mosquitto as deploy/mosquitto configures it, and on a NATS cluster."""

import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from lipgate_link.keys import Bundle
from lipgate_link.protocol.messages import StreamOutcome
from tests.support.brokers import MosquittoBroker, NatsCluster, RecordingMqttClient, find_free_port
from tests.support.gateways import PCM, GatewayHarness
from tests.support.programs import require_program
from tests.support.waiting import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy/mosquitto"


def test_two_sites_share_mosquitto_with_tls_and_acls(tmp_path):
    def sync_broker_files():
        require_program("setpriv")
        script = DEPLOY_DIRECTORY / "lipgate-mosquitto-sync"
        subprocess.run([script, tmp_path, site_a.directory.path, site_b.directory.path], check=True)

    def create_client(bundle, *filters):
        return RecordingMqttClient(port, *filters, username=bundle.username, password=bundle.password, ca=ca_path)

    def is_accepted(bundle):
        with create_client(bundle) as client:
            return client.is_accepted

    port = find_free_port()
    brokers = [f"mqtts://127.0.0.1:{port}"]
    site_a = GatewayHarness(tmp_path / "a", "outputs.mqtt = true", brokers=brokers, prefix="sites/a", own_ca=True)
    ca_path = site_a.directory.ca_certificate_path
    site_b = GatewayHarness(tmp_path / "b", brokers=brokers, prefix="sites/b", ca=ca_path)
    panel_bundle = site_a.enrol_device("panel", "appliance")
    voice_bundle = site_a.enrol_device("voice", "voice", grants={"panel": "normal"})
    same_name_bundle = site_b.enrol_device("panel")
    sync_broker_files()
    config = (DEPLOY_DIRECTORY / "lipgate.conf").read_text().replace("/etc/mosquitto/lipgate", str(tmp_path))
    with MosquittoBroker(config.replace("listener 8883", "listener {port} 127.0.0.1"), port) as broker, site_a, site_b:
        with RecordingMqttClient(port, ca=ca_path) as anonymous:
            assert not anonymous.is_accepted
        with create_client(same_name_bundle, "#") as eavesdropper:
            eavesdropper.publish("sites/a/up/panel", b"forged", qos=1)
            panel = site_a.connect_device(panel_bundle).join_session()
            voice = site_a.connect_device(voice_bundle).join_session()
            assert voice.play_speech("panel").result == "played" and panel.received_pcm == PCM
            site_b.connect_device(same_name_bundle).join_session().send_reading(heat=1.0)
            wait_until(lambda: eavesdropper.messages, "a downlink packet")
        assert {message.topic for message in eavesdropper.messages} == {"sites/b/down/panel"}
        assert site_a.call_operation("status")["counts"]["refused_packets"] == 0

        with create_client(voice_bundle) as old_key_client:
            site_a.call_operation("rotate", name="voice")
            sync_broker_files()
            broker.process.send_signal(signal.SIGHUP)
            wait_until(lambda: not old_key_client.paho.is_connected(), "the old connection to close")
        new_bundle = Bundle.load(site_a.directory.get_key_path("voice"))
        wait_until(lambda: is_accepted(new_bundle), "the new password to be accepted")
        assert not is_accepted(voice_bundle)


def assert_traffic_flows(gateway, heat):
    """Retry until a reading and a stream arrive, since packets are lost while a connection fails over."""
    node, voice, _ = gateway.devices
    stream_ids = set()

    def send_traffic():
        if not all(map(gateway.retry_join, gateway.devices)):
            time.sleep(0.1)
            return False
        node.run_action(lambda endpoint, now: endpoint.read({"heat": heat}, now))
        stream_ids.add(voice.start_speech("panel"))
        time.sleep(0.2)
        played_ids = {outcome.stream_id for outcome in voice.get_events(StreamOutcome) if outcome.result == "played"}
        return played_ids & stream_ids and gateway.get_row("node")["readings"] == {"heat": heat}

    wait_until(send_traffic, f"speech and the reading heat={heat}", timeout=80)


def test_three_gateways_fail_over_when_a_nats_server_is_killed(tmp_path):
    with NatsCluster(tmp_path) as cluster, ExitStack() as stack:
        gateways = []
        for index in range(3):
            prefix = f"site{index}"
            rotated_urls = cluster.urls[index:] + cluster.urls[:index]
            gateway = stack.enter_context(GatewayHarness(tmp_path / prefix, brokers=rotated_urls, prefix=prefix))
            gateway.connect_device(gateway.enrol_device("node"))
            gateway.connect_device(gateway.enrol_device("voice", "voice", grants={"*": "normal"}))
            gateway.connect_device(gateway.enrol_device("panel", "appliance"))
            gateways.append(gateway)
        for gateway in gateways:
            assert_traffic_flows(gateway, heat=1.0)
        connection = gateways[0].daemon.transports.main_connection
        killed_url = connection.broker_url
        cluster.kill_server(cluster.urls.index(killed_url))
        for gateway in gateways:
            assert_traffic_flows(gateway, heat=2.0)
        assert connection.broker_url not in (None, killed_url)
