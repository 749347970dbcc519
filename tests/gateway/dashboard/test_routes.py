"""The JSON API, the CSV exports and the metrics, over HTTP."""

import csv
import io
import json
import re

import pytest

from lipgate.cli import main
from lipgate_gateway import setup
from lipgate_gateway.api.operations import OPERATIONS
from lipgate_gateway.dashboard.csv_export import encode_csv
from tests.support.dashboard import HTML_MARKUP, SPREADSHEET_FORMULA, send_request
from tests.support.waiting import wait_until


def fetch_csv_rows(gateway, path):
    return list(csv.DictReader(io.StringIO(send_request(gateway, path).text)))


def test_every_documented_path_is_served_and_only_health_is_public(gateway):
    text = send_request(gateway, "/api/openapi.json").text
    document = json.loads(text)
    assert {f"/api/{name}" for name in OPERATIONS} < set(document["paths"])
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) <= set(document["components"]["schemas"])
    for path, methods in document["paths"].items():
        body = {"unknown": 1} if "post" in methods else None
        parameters = methods.get("get", {}).get("parameters", [])
        query = "?name=fridge" if any(parameter["required"] for parameter in parameters) else ""
        assert send_request(gateway, path + query, body).status == (400 if body else 200), path
        assert send_request(gateway, path, body, Authorization="").status == (200 if path == "/health" else 401), path


def test_command_needs_a_same_origin_post_and_is_audited(gateway):
    gateway.enrol_device("door")
    assert send_request(gateway, "/api/quarantine?name=door").status == 405
    assert send_request(gateway, "/api/quarantine", {"name": "door"}, Origin="http://other.invalid").status == 403
    assert gateway.get_row("door")["state"] == "learning"
    assert send_request(gateway, "/api/quarantine", {"name": "door"}).status == 200
    records = json.loads(send_request(gateway, "/api/log?kinds=action&kinds=verdict&subject=door&limit=2").text)
    assert {record["summary"] for record in records} == {
        "quarantined door (by the API from 127.0.0.1)",
        "door is quarantined: by an operator",
    }
    assert send_request(gateway, "/api/remove", {"name": "door"}).status == 200


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_cause"),
    [
        pytest.param("/api/node?name=nobody", None, 400, "nobody", id="unknown device"),
        pytest.param("/api/log?limit=many", None, 400, "limit", id="wrong type"),
        pytest.param("/api/nodes.csv?stat=suspect", None, 400, "stat", id="unknown parameter"),
        pytest.param("/api/release", b"name=fridge", 400, "JSON object", id="form encoding"),
        pytest.param("/api/release", b'{"name": "\xff"}', 400, "JSON object", id="invalid UTF-8"),
        pytest.param("/api/release", b'{"name":' + b"[" * 100_000, 400, "JSON object", id="deep nesting"),
        pytest.param("/api/release", b" " * ((1 << 20) + 1), 413, "over 1 MB", id="oversized body"),
    ],
)
def test_error_response_names_the_cause(gateway, path, body, expected_status, expected_cause):
    response = send_request(gateway, path, body)
    assert response.status == expected_status
    assert expected_cause in json.loads(response.text)["error"]


def test_csv_export_escapes_formulas_but_not_negative_numbers(gateway):
    escaped_formula = f"'{SPREADSHEET_FORMULA}"
    [fridge] = [row for row in fetch_csv_rows(gateway, "/api/nodes.csv") if row["name"] == "fridge"]
    assert (fridge["room"], fridge["y"]) == (escaped_formula, "-2.0")
    speech_rows = fetch_csv_rows(gateway, "/api/log.csv?kinds=speech")
    assert [row["caption"] for row in speech_rows] == [escaped_formula, HTML_MARKUP]
    [reading] = fetch_csv_rows(gateway, "/api/readings.csv?name=fridge")
    assert (reading["quantity"], reading["value"]) == (HTML_MARKUP, "-18.5")


def test_csv_encoding_handles_leading_whitespace_and_null_characters():
    text = encode_csv([("+1", " @x", "\t1", "a;=1", "é\0", -1)]).decode("utf-8-sig")
    assert text == """"'+1","' @x","'\t1","a;=1","é\ufffd",-1\r\n"""


def test_metrics_report_counts_and_escape_labels(gateway):
    gateway.call_operation("quarantine", name=f"z:{HTML_MARKUP}")
    lines = send_request(gateway, "/metrics").text.splitlines()
    gateway.call_operation("release", name=f"z:{HTML_MARKUP}")
    assert {
        "lipgate_healthy 1",
        'lipgate_devices{state="quarantined"} 1',
        'lipgate_events_total{what="speech_refused"} 1',
        r'lipgate_device_distrusted{name="z:<img src=x onerror=\"alert(1)\">",state="quarantined"} 1',
    } <= set(lines)


def test_read_only_token_allows_every_query_and_no_command(gateway, capsys):
    def print_token(*options):
        assert main(["gateway", "--dir", str(gateway.directory.path), "token", "--read-only", *options]) == 0
        return capsys.readouterr().out.strip()

    def get_status_code(token, path, body=None):
        return send_request(gateway, path, body, Authorization=f"Bearer {token}").status

    token = print_token()
    assert token == print_token()
    assert [get_status_code(token, path) for path in ("/metrics", "/api/nodes", "/api/log.csv")] == [200] * 3
    command_names = [name for name, operation in OPERATIONS.items() if operation.method == "POST"]
    assert {get_status_code(token, f"/api/{name}", {"name": "fridge"}) for name in command_names} == {403}
    new_token = print_token("--new")
    assert (get_status_code(token, "/metrics"), get_status_code(new_token, "/metrics")) == (401, 200)
    gateway.directory.read_only_token_path.unlink()
    assert get_status_code(new_token, "/metrics") == 401
    assert get_status_code("", "/metrics") == 401
    assert send_request(gateway, "/metrics").status == 200


def test_reason_for_a_quarantine_is_in_its_log_entry_and_csv_row(gateway):
    gateway.enrol_device("hatch")
    send_request(gateway, "/api/quarantine", {"name": "hatch", "reason": "=lid is open"})
    [row] = fetch_csv_rows(gateway, "/api/log.csv?kinds=action&subject=hatch&limit=1")
    gateway.call_operation("remove", name="hatch")
    assert row["summary"] == "quarantined hatch: =lid is open (by the API from 127.0.0.1)"
    assert row["reason"] == "'=lid is open"


def test_device_filter_matches_the_sender_or_the_appliance(gateway):
    def count_streams(name):
        return len(fetch_csv_rows(gateway, f"/api/log.csv?kinds=speech&device={name}"))

    for _ in ("queued", "stored"):
        assert [count_streams(name) for name in ("announcer", "panel", "fridge")] == [2, 2, 0]
        gateway.call_operation("save")


@pytest.mark.parametrize(
    ("path", "body", "expected_error"),
    [
        ("/api/enrol", {"devices": [{"name": "fridge"}]}, "fridge is already enrolled"),
        ("/api/node?name=nobody", None, "no device named 'nobody' is enrolled"),
    ],
)
def test_error_gives_no_command_line_advice(gateway, path, body, expected_error):
    assert json.loads(send_request(gateway, path, body).text) == {"error": expected_error}


def test_renewing_the_token_revokes_the_old_one(gateway):
    def get_status_code(token):
        return send_request(gateway, "/api/status", Authorization=f"Bearer {token}").status

    old_token = gateway.daemon.web_server.token
    new_token = setup.load_token(gateway.directory, renew=True)
    wait_until(lambda: get_status_code(old_token) == 401, "the old token to be rejected")
    assert get_status_code(new_token) == 200
