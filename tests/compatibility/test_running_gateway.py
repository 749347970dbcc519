"""What a running gateway serves: the OpenAPI document, CSV exports, metrics and replies to devices."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

from lipgate import Voice
from lipgate.cli import main
from lipgate_gateway import setup
from lipgate_gateway.daemon import Daemon
from lipgate_gateway.folder import Folder
from tests.compatibility.snapshot import FIXTURES_DIRECTORY, assert_matches_snapshot, get_field_names, to_key_set

TIMEOUT_S = 60
PROSE_KEYWORDS = {"description", "summary", "info"}


class RunningGateway(NamedTuple):
    directory: Path
    dashboard_url: str

    def fetch_text(self, path):
        token = (self.directory / "token").read_text().strip()
        request = Request(urljoin(self.dashboard_url, path), headers={"Authorization": f"Bearer {token}"})
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S) as response:
            return response.read().decode("utf-8-sig")


def use_ephemeral_ports(directory):
    settings_path = directory / "gateway.toml"
    settings_path.write_text(re.sub(r'listen = "127.0.0.1:\d+"', 'listen = "127.0.0.1:0"', settings_path.read_text()))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "gateway", tmp_path_factory.mktemp("running") / "gateway")
    use_ephemeral_ports(directory)
    command = [sys.executable, "-m", "lipgate", "gateway", "--dir", directory, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            addresses = json.loads(process.stdout.readline())
            assert addresses["brokers"]
            assert main(["gateway", "--dir", str(directory), "bundles"]) == 0
            yield RunningGateway(directory, addresses["dashboard"])
        finally:
            process.terminate()


def normalise_openapi(node):
    """Drop prose, and key each list that a later release may extend by the names of its items."""
    if isinstance(node, list):
        return [normalise_openapi(item) for item in node]
    if not isinstance(node, dict):
        return node
    normalised = {}
    for keyword, value in node.items():
        if keyword == "properties":
            required_names = node.get("required", ())
            normalised[keyword] = {
                name: normalise_openapi(schema) | {"required": name in required_names} for name, schema in value.items()
            }
        elif keyword == "parameters":
            normalised[keyword] = {parameter["name"]: normalise_openapi(parameter) for parameter in value}
        elif keyword == "enum":
            normalised[keyword] = to_key_set(value)
        elif keyword not in PROSE_KEYWORDS and not (keyword == "required" and isinstance(value, list)):
            normalised[keyword] = normalise_openapi(value)
    return normalised


def test_openapi_document(gateway):
    assert_matches_snapshot("openapi", normalise_openapi(json.loads(gateway.fetch_text("/api/openapi.json"))))


def test_csv_columns_and_metric_names(gateway):
    paths = ["/api/nodes.csv", "/api/log.csv", "/api/readings.csv?name=n1"]
    columns = {path: dict(enumerate(gateway.fetch_text(path).splitlines()[0].split(","))) for path in paths}
    metric_types = dict(re.findall(r"# TYPE (\w+) (\w+)", gateway.fetch_text("/metrics")))
    assert_matches_snapshot("exports", {"columns": columns, "metrics": metric_types})


def test_speech_outcome_and_its_audit_record(gateway, run_json):
    key_path = gateway.directory / "keys/announcer.key"
    with Voice(key_path, timeout=TIMEOUT_S) as voice:
        speech = voice.start(rate=16000, to="panel")
        speech.write(np.zeros(1600, np.int16))
        outcome = speech.wait()
        speech.cancel()
    assert not outcome
    assert outcome.result == "refused"
    assert str(outcome) == f"refused: {outcome.reason}"
    options = ["--key", key_path, "--timeout", TIMEOUT_S]
    outputs = {"say": run_json("say", FIXTURES_DIRECTORY / "word.mp4", "--to", "panel", *options, exit_status=3)}
    run_json("gateway", "--dir", gateway.directory, "bundles", "announcer")  # an action flushes the audit log
    outputs["log"] = json.loads(gateway.fetch_text("/api/log?kinds=speech&limit=1"))
    assert outputs["log"][0]["detail"]["caption"] == ""
    assert_matches_snapshot("json-speech", get_field_names(outputs))


def test_doctor_json_fields(gateway, run_json):
    report = run_json("doctor", "--key", gateway.directory / "keys/n2.key", "--timeout", TIMEOUT_S)
    check_names = to_key_set(check["check"] for check in report["checks"])
    assert_matches_snapshot("json-doctor", {"fields": get_field_names(report), "checks": check_names})


def test_daemon_example(tmp_path):
    directory = tmp_path / "site"
    assert isinstance(setup.create(directory), Folder)
    use_ephemeral_ports(directory)

    async def enrol_panel():
        async with Daemon(Folder(directory)) as daemon:
            await daemon.call("enrol", devices=[{"name": "panel", "kind": "appliance"}])

    asyncio.run(enrol_panel())
    assert (directory / "keys/panel.key").exists()
