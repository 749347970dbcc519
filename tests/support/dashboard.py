"""A gateway with its web server enabled, and an HTTP client for it."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

from tests.support.gateways import GatewayHarness
from tests.support.guests import GUEST_TOML, ZIGBEE_SOURCE_TOML, connect_guest
from tests.support.waiting import wait_until

WEB_TOML = "web.enabled = true\n"
HTML_MARKUP = '<img src=x onerror="alert(1)">'
SPREADSHEET_FORMULA = '=HYPERLINK("x","y")'


class HttpResponse(NamedTuple):
    status: int
    text: str


@contextmanager
def run_populated_gateway(path):
    """Yield a gateway with one device of each kind, whose free text contains markup and formulas."""
    with GatewayHarness(path, WEB_TOML + GUEST_TOML + ZIGBEE_SOURCE_TOML) as gateway:
        panel = gateway.add_device("panel", "appliance", room=HTML_MARKUP)
        panel.run_action(lambda endpoint, _: endpoint.send_health({"speaker": HTML_MARKUP, "uptime": 7200}))
        voice = gateway.add_device("announcer", "voice", grants={"panel": "normal"})
        voice.play_speech("panel", caption=HTML_MARKUP)
        voice.play_speech("panel", caption=SPREADSHEET_FORMULA, priority="urgent")
        gateway.add_device("fridge", room=SPREADSHEET_FORMULA, place=(1, -2, 0)).send_reading(**{HTML_MARKUP: -18.5})
        with connect_guest(gateway) as client:
            client.publish(f"z2m/{HTML_MARKUP}", b'{"contact": 1}')
            wait_until(lambda: gateway.call_operation("nodes", kind="stock")["nodes"], "the third-party device")
        yield gateway


def send_request(gateway, path, body=None, **headers):
    """GET `path` with the token, or POST `body` (bytes, or a dict as JSON) to it."""
    server = gateway.daemon.web_server
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(server.origin + path, data, {"Authorization": f"Bearer {server.token}"} | headers)
    try:
        with urllib.request.urlopen(request) as response:
            return HttpResponse(response.status, response.read().decode("utf-8-sig"))
    except urllib.error.HTTPError as error:
        with error:
            return HttpResponse(error.code, error.read().decode())
