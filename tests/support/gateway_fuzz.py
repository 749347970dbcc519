"""A mutation fuzzer for the gateway's parsers and the code that consumes their results.

Each target is a context manager that takes a temporary directory and yields a function of the input bytes.
"""

import asyncio
import json
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import msgspec

from lipgate_errors import InputError
from lipgate_gateway import setup
from lipgate_gateway.api.enrolment_csv import read_enrolment_csv
from lipgate_gateway.api.operations import handle_control_request
from lipgate_gateway.integrations.third_party import formats
from lipgate_gateway.integrations.third_party.monitor import ThirdPartyMonitor
from lipgate_gateway.integrations.third_party.topic_patterns import TopicPattern
from lipgate_gateway.runtime import GatewayRuntime
from lipgate_gateway.settings import GatewaySettings
from lipgate_service.config import load_settings
from lipgate_service.csv_reader import CsvColumn, CsvTable

MAX_MUTATIONS_PER_INPUT = 3
MUTATION_TOKENS = [
    *(bytes([byte]) for byte in b'\0\xff"\n\r,;.-/:{}[]\\#+= 09'),
    *b"null true 1e999 nan".split(),
    b"9" * 30,
    b"9" * 5000,
    b"[" * 2000,
    b"\\ud800",
    "²٣İ".encode(),
    b"{}",
    b"[]",
]
CHIRPSTACK_EVENT = {
    "deviceInfo": {"devEui": "0102030405060708", "deviceName": "Door"},
    "devEUI": "AQIDBAUGBwg=",
    "fCnt": 77,
    "object": {"heat": 21.5, "air": {"wet": True}},
    "rxInfo": [{"gatewayId": "g", "rssi": -80}],
    "txInfo": {"dr": 5},
}
CONTROL_REQUESTS = [
    ("enrol", {"devices": [{"name": "a", "place": [1, 2, 3], "grants": {"*": "low"}}], "update": True}),
    ("log", {"kinds": ["action"], "subject": "a", "limit": 5, "before": 99}),
    ("readings", {"name": "a", "limit": 5}),
    ("quarantine", {"name": "a", "reason": "why"}),
    ("moved", {"name": "a", "room": "hall", "place": [1.5, 2, 3]}),
]
SETTINGS_TOML = b"""prefix = "a/b"
[broker]
urls = ["mqtts://pi:8883"]
ca = "~/ca.pem"
[[stock]]
name = "z"
format = "json"
topic = "z/{node}"
[[announce]]
node = "*"
reading = "wet"
above = 0.5
to = "a"
audio = "a.wav"
[[webhook]]
url = "http://[::1]:80/a"
"""
CSV_COLUMNS = [CsvColumn("t", "time"), CsvColumn("x", "number", optional=True)]


@contextmanager
def open_uplink_target(parse_message, _directory):
    monitor = ThirdPartyMonitor()

    def process_input(data):
        try:
            uplink = parse_message(data)
        except ValueError as error:  # the transport catches any ValueError of these parsers
            raise InputError(str(error)) from error
        if uplink:
            monitor.receive_uplink("device", uplink, time.monotonic())
            snapshot_json = msgspec.json.encode(monitor.create_snapshot("device"))
            monitor.restore_snapshot("device", msgspec.json.decode(snapshot_json), 0)

    yield process_input


@contextmanager
def open_file_target(read_file, directory):
    def process_input(data):
        path = directory / "input"
        path.write_bytes(data)
        read_file(path)

    yield process_input


@contextmanager
def open_control_target(directory):
    def process_input(data):
        reply = json.loads(runner.run(handle_control_request(runtime, data)))
        if "error" in reply:
            raise InputError(reply["error"])

    with asyncio.Runner() as runner:
        runtime = GatewayRuntime(setup.create(directory / "site"), GatewaySettings())
        yield process_input
        runner.run(runtime.close())


def _encode_json(value):
    return json.dumps(value).encode()


TARGETS = {  # name -> the target, and its seed inputs
    "chirpstack": (
        partial(open_uplink_target, formats.parse_chirpstack_event),
        [_encode_json(CHIRPSTACK_EVENT), _encode_json(CHIRPSTACK_EVENT | {"deviceInfo": None})],
    ),
    "things_stack": (
        partial(open_uplink_target, formats.parse_things_stack_event),
        [b'{"end_device_ids": {"device_id": "a"}, "uplink_message": {"decoded_payload": [{"id": 1}, nan]}}'],
    ),
    "mysensors": (
        partial(open_uplink_target, formats.parse_mysensors_line),
        [b"7;2;1;0;0;21.4\r\n", b"7;255;3;0;0;88"],
    ),
    "json": (
        partial(open_uplink_target, partial(TopicPattern("z/{node}", counter_field="n").parse_message, "z/a")),
        [b'{"rssi": -70, "n": 5, "state": "ON", "air": {"heat": 2.5}}', b"21.5"],
    ),
    "csv_table": (
        partial(open_file_target, lambda path: list(CsvTable(path, CSV_COLUMNS, "number"))),
        [b't,x,y\n1.5,"1,234.5",2\n2024-01-31T12:00:00+01:00,,\n', b"t;x\n31/01/24 1:00 PM;1,5\n1 Feb 2024;2\n"],
    ),
    "enrolment_csv": (
        partial(open_file_target, read_enrolment_csv),
        [b'name,kind,x,y,speak_on,unwitnessed\na,node,1,2,"b, c",yes\n'],
    ),
    "settings": (partial(open_file_target, lambda path: load_settings(path, GatewaySettings)), [SETTINGS_TOML]),
    "requests": (
        open_control_target,
        [_encode_json({"operation": name, "arguments": arguments, "by": "x"}) for name, arguments in CONTROL_REQUESTS],
    ),
}


def mutate_input(data, rng):
    for _ in range(rng.randrange(MAX_MUTATIONS_PER_INPUT + 1)):
        offset = rng.randrange(len(data) + 1)
        random_byte = rng.randbytes(1)
        tokens = [rng.choice(MUTATION_TOKENS), rng.choice(MUTATION_TOKENS)]
        duplicated = data[rng.randrange(offset + 1) : offset]
        inserted = rng.choice([b"", random_byte, *tokens, duplicated])
        deleted_count = rng.choice([0, 1, 1, 2, 5])
        data = data[:offset] + inserted + data[offset + deleted_count :]
    return data


def fuzz_target(name, input_count, rng, directory):
    """Return the counts `read` and `refused`, and `slowest_ms`. Any exception but `InputError` fails an assertion."""
    open_target, seeds = TARGETS[name]
    results = Counter()
    with open_target(directory) as process_input:
        for _ in range(input_count):
            data = mutate_input(rng.choice(seeds), rng)
            started_at = time.process_time()
            try:
                process_input(data)
                results["read"] += 1
            except InputError:
                results["refused"] += 1
            except Exception as error:
                raise AssertionError(f"{name} crashed on {data[:2000]!r}") from error
            results["slowest_ms"] = max(results["slowest_ms"], round(1000 * (time.process_time() - started_at)))
    return results
