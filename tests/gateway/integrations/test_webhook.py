"""Webhook alerts, as a local HTTP server receives them."""

import hmac
import json

import pytest
from aiohttp import web

from lipgate_gateway.comdet import TrustStateChanged
from lipgate_gateway.integrations import webhook
from lipgate_service.web_server import WebServer
from tests.support.brokers import EventLoopThread
from tests.support.gateways import GatewayHarness
from tests.support.waiting import wait_until

SECRET = "shared secret"


def send_forged_reading(node):
    def intercept_reading(endpoint, now):
        endpoint.read({"heat": 1.0}, now)
        return endpoint.outgoing()[0]

    packet = node.run_action(intercept_reading)
    node.transport.send(packet[:-1] + bytes([packet[-1] ^ 1]))


def test_alerts_are_signed_ordered_and_retried(tmp_path, monkeypatch):
    requests = []  # body and signature header

    async def handle_alert(request):
        requests.append((await request.read(), request.headers["X-Lipgate-Signature"]))
        return web.Response(status=503 if len(requests) == 1 else 204)

    monkeypatch.setattr(webhook, "INITIAL_RETRY_DELAY_S", 0.01)
    server = WebServer(public_paths=["/hook"])
    server.app.router.add_post("/hook", handle_alert)
    with (
        EventLoopThread(server),
        GatewayHarness(tmp_path, f'[[webhook]]\nurl = "{server.origin}/hook"\nsecret = "{SECRET}"') as gateway,
    ):
        node = gateway.add_device("node")
        gateway.add_device("panel", "appliance")
        gateway.call_operation("quarantine", name="node")
        wait_until(lambda: len(requests) == 2, "the quarantine alert and its retry")
        send_forged_reading(node)
        wait_until(lambda: len(requests) == 3, "the intruder alert")
        gateway.advance_clock(10)
        wait_until(lambda: len(requests) == 4, "the offline alert")

    alerts = [json.loads(body) for body, _ in requests]
    assert [(alert["event"], alert["node"]) for alert in alerts] == [
        ("quarantine", "node"),
        ("quarantine", "node"),
        ("intruder", "node"),
        ("offline", "panel"),
    ]
    for body, signature in requests:
        assert signature == f"sha256={hmac.digest(SECRET.encode(), body, 'sha256').hex()}"


@pytest.mark.parametrize(
    ("status", "expected_events"),
    [(503, ["alarm_failure", "suspect"]), (404, ["alarm_failure"]), (400, [])],
)
def test_default_alerts_outlast_a_restart_and_a_corrected_url(tmp_path, status, expected_events):
    alerts = []

    async def handle_alert(request):
        alerts.append(await request.json())
        return web.Response(status=204)

    async def handle_outage(_request):
        return web.Response(status=status)

    def list_problems():
        return gateway.call_operation("status")["problems"]

    server = WebServer(public_paths=["/hook", "/down"])
    server.app.router.add_post("/hook", handle_alert)
    server.app.router.add_post("/down", handle_outage)
    rule_toml = '[[announce]]\nnode = "leak"\nreading = "wet"\nequals = true\nto = "panel"\naudio = "leak.wav"\n'
    with (
        EventLoopThread(server),
        GatewayHarness(tmp_path, f'{rule_toml}[[webhook]]\nurl = "{server.origin}/down"') as gateway,
    ):
        gateway.enrol_device("panel", "appliance")
        node = gateway.add_device("leak")
        suspicion = TrustStateChanged("leak", "suspect", gateway.now, ("anomalous readings",))
        gateway.service_thread.call_function(gateway.runtime.handle_events, [suspicion])
        wait_until(lambda: gateway.runtime.counters["webhook_failures"], "the first request")
        node.send_reading(wet=1.0)
        wait_until(lambda: gateway.runtime.counters["alarm"], "the alarm to fail")
        wait_until(lambda: gateway.runtime.counters["webhook_failures"] >= 2, "the second request")
        expected_problem = (
            f"the webhook at 127.0.0.1 answered with status {status}; queued alerts: {len(expected_events)}"
        )
        assert expected_problem in list_problems()
        gateway.stop()
        settings_path = gateway.directory.settings_path
        settings_path.write_text(settings_path.read_text().replace("/down", "/hook"))
        gateway.start()
        wait_until(lambda: len(alerts) == len(expected_events), "the stored alerts")
        gateway.stop()
        gateway.start()
        gateway.call_operation("quarantine", name="leak")
        wait_until(lambda: len(alerts) > len(expected_events), "the quarantine alert")

    assert [alert["event"] for alert in alerts] == [*expected_events, "quarantine"]
    if expected_events:
        assert alerts[0]["summary"] == "alarm of leak (learning) for wet = 1 is undelivered: panel is offline"
