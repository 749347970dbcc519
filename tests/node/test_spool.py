"""The node's spool, alone and between real processes."""

import subprocess
import sys
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from lipgate.node.spool import ReadingSpool, find_spool_path
from lipgate_errors import ResourceError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.outbox import QueuedReading
from tests.support.gateways import create_gateway_directory, enrol_nodes, start_gateway_process
from tests.support.waiting import wait_until


def open_spool(path, **options):
    return closing(ReadingSpool(path, lambda: 5.0, **options))


def add_readings(spool, sequence_numbers):
    for number in sequence_numbers:
        spool.add_reading(QueuedReading(100 + number, number, float(number), {"index": float(number)}))


def list_ids(spool):
    return [reading.reading_id for reading in spool.list_before(999, 999)]


def test_readings_of_an_earlier_boot_keep_their_ids_order_and_times(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    with open_spool(tmp_path / "spool", capacity=3) as spool:
        add_readings(spool, range(4))
        spool.remove_readings({2})
        assert spool.dropped_count == 1
    monkeypatch.setattr(time, "time", lambda: 1e9 + 3605)
    with open_spool(tmp_path / "spool") as spool:
        add_readings(spool, [0])
        readings = spool.list_before(999, 999)
        assert [(reading.reading_id, reading.uptime) for reading in readings] == [(100, 0), (103, -3600), (101, -3600)]
        assert [reading.reading_id for reading in spool.list_after(-1, 999)] == [100]
        spool.remove_readings({reading.sequence_number for reading in readings})
    assert list(tmp_path.iterdir()) == []


def test_unwritable_spool_keeps_readings_in_memory(tmp_path):
    with open_spool(tmp_path / "spool") as spool:
        add_readings(spool, [0])
        spool._connection.execute("PRAGMA query_only = ON")
        add_readings(spool, [1])
        assert (len(spool), list_ids(spool)) == (2, [101, 100])


def test_damaged_spool_is_renamed_and_a_locked_one_is_refused(tmp_path):
    (tmp_path / "spool").write_bytes(b"not a database" * 100)
    with open_spool(tmp_path / "spool") as spool:
        add_readings(spool, [0])
        with pytest.raises(ResourceError, match="another `lipgate node` is using it"):
            open_spool(tmp_path / "spool")
        assert list_ids(spool) == [100]
    assert (tmp_path / "spool.damaged").read_bytes() == b"not a database" * 100


def test_default_spool_outlasts_a_new_key_or_address_and_is_not_shared_between_sites(tmp_path):
    bundle = Bundle("hall", "node", generate_key())
    path = find_spool_path(tmp_path, bundle)
    path.touch()
    rotated_bundle = replace(bundle, key=generate_key())
    other_brokers = ("mqtt://gateway.example:1883",)
    assert find_spool_path(tmp_path, rotated_bundle) == path
    assert find_spool_path(tmp_path, replace(bundle, brokers=other_brokers)) == path
    assert find_spool_path(tmp_path, replace(rotated_bundle, brokers=other_brokers)) != path
    assert find_spool_path(tmp_path, replace(rotated_bundle, name="hall-2")) != path


def test_readings_survive_a_killed_node_and_a_killed_gateway(tmp_path):
    directory = create_gateway_directory(tmp_path / "site", "storage.flush_seconds = 9999")
    enrol_nodes(directory, "hall")
    command = [sys.executable, "-m", "lipgate", "node", "--key", directory.get_key_path("hall"), "--state", tmp_path]
    start_timestamp = time.time()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as node:
        node.stdin.write("".join(f'{{"index": {index}}}\n' for index in range(70)) + "invalid\n")
        node.stdin.flush()
        next(line for line in node.stderr if "line 71" in line)
        node.kill()
    kill_timestamp = time.time()

    def list_readings(limit=999):
        return call_operation(directory, "readings", name="hall", limit=limit)

    with start_gateway_process(directory) as gateway, subprocess.Popen(command, stdin=subprocess.PIPE) as node:
        try:
            wait_until(lambda: len(list_readings()) == 70, "the backlog to be received")
        finally:
            node.kill()
            gateway.kill()
    assert list_readings() == []

    with start_gateway_process(directory) as gateway:
        try:
            subprocess.run(command, input=b'{"index": 70}', check=True)
        finally:
            gateway.kill()
    readings = list_readings()
    assert [reading["values"]["index"] for reading in readings] == list(range(71))
    assert start_timestamp < readings[0]["at"] < kill_timestamp
    assert list_readings(limit=3) == readings[-3:]
    assert not (tmp_path / "hall.spool").exists()
