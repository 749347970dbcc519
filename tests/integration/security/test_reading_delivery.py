"""Acknowledged readings between the real node and engine, in virtual time."""

import random

import pytest

from lipgate_gateway.comdet import IntruderAlarm, TrustStateChanged
from lipgate_gateway.core import sessions
from lipgate_gateway.core.events import MessageDropped, ReadingReceived
from lipgate_gateway.core.receipts import ReceiptLedger
from lipgate_link.outbox import QueuedReading, ReadingStore
from lipgate_link.protocol.header import PacketKind
from lipgate_link.protocol.messages import Pong
from tests.support.site import VirtualSender, VirtualSite, deliver_unchanged, drop_all_packets

MAX_FRAME_BYTES = 250
LONGEST_NAME = "n" * 32


@pytest.fixture
def site():
    site = VirtualSite()
    site.power_off(site.lobby)
    site.power_off(site.assistant)
    return site


def add_node(site, name="leak", store=None):
    site.power_off(site.add_device(name, "node"))
    node = VirtualSender(site, site.get_bundle(name), store=store)
    site.devices.append((name, node))
    site.run_for(0.1)
    return node


def send_readings(site, node, indices, interval_s):
    for index in indices:
        node.send_reading(index=index)
        site.run_for(interval_s, step=min(interval_s, 15))


def list_received_indices(site):
    return [event.values["index"] for event in site.get_events(ReadingReceived)]


def run_until_delivered(site, node, timeout):
    for _ in range(2 * timeout):
        site.run_for(0.5, step=0.5)
        if node.endpoint.is_delivery_complete:
            return
    pytest.fail(f"readings not delivered within timeout={timeout} s")


@pytest.mark.parametrize("interval_s", [0.025, 1, 20])
def test_each_reading_arrives_once_despite_loss_duplication_and_reordering(site, interval_s):
    rng = random.Random(1)
    node = add_node(site, LONGEST_NAME)
    site.intercept = lambda _direction, _name, packet: [
        (rng.uniform(0, 0.4), packet) for _ in range(rng.choices([0, 1, 2], [30, 65, 5])[0])
    ]
    send_readings(site, node, range(300), interval_s)
    run_until_delivered(site, node, timeout=300)
    assert sorted(list_received_indices(site)) == list(range(300))
    assert max(len(packet.data) for packet in site.recorded_packets) <= MAX_FRAME_BYTES


def test_lone_lost_reading_is_resent_within_a_second(site):
    node = add_node(site)
    site.run_for(10, step=1)
    node.send_reading(index=0)
    node.endpoint.outgoing()
    site.run_for(1)
    assert list_received_indices(site) == [0]


def test_backlog_of_a_day_follows_the_current_reading_and_raises_no_suspicion(site):
    node = add_node(site)
    send_readings(site, node, range(60), 60)
    site.intercept = drop_all_packets
    send_readings(site, node, range(60, 1500), 60)
    site.events.clear()
    site.intercept = deliver_unchanged
    site.run_until(lambda: list_received_indices(site), "the first burst")
    assert list_received_indices(site)[-1] == 1499
    run_until_delivered(site, node, timeout=60)
    assert sorted(list_received_indices(site)) == list(range(60, 1500))
    oldest = site.get_events(ReadingReceived)[-1]
    assert oldest.age_s == pytest.approx(1440 * 60, abs=75)
    send_readings(site, node, range(1500, 1540), 60)
    assert not site.get_events(TrustStateChanged | IntruderAlarm | MessageDropped)


def test_backlog_of_more_boots_than_the_gateway_remembers_has_no_duplicates(site):
    receipts = site.gateway.receipts = ReceiptLedger(has_storage=True)
    store = ReadingStore()
    for index in range(300):
        store.add_reading(QueuedReading(site.random.getrandbits(48), index - 300, 0.0, {"index": index}))
    node = add_node(site, store=store)
    for _ in range(300):
        site.run_for(10, step=1)
        receipts.mark_stored(receipts.list_queued_ids())
    assert node.endpoint.is_delivery_complete
    assert sorted(list_received_indices(site)) == list(range(300))


def test_fast_sensor_with_a_backlog_stays_within_the_rate_limit(site):
    node = add_node(site, store=ReadingStore(capacity=9999))
    site.intercept = drop_all_packets
    send_readings(site, node, range(1000), 0.1)
    site.intercept = deliver_unchanged
    site.run_until(lambda: node.is_joined, "the node to rejoin")
    start_count = len(site.get_recorded_packets("up"))
    send_readings(site, node, range(1000, 1800), 0.025)
    assert len(site.get_recorded_packets("up")) - start_count <= 50 * 20 + 32


def test_reading_is_kept_until_it_is_stored_and_resent_after_a_crash(site):
    site.gateway.receipts = ReceiptLedger(has_storage=True)
    node = add_node(site)
    send_readings(site, node, [0], 100)
    assert len(site.get_recorded_packets("up", kind=PacketKind.READING)) == 1
    assert not node.endpoint.is_delivery_complete

    receipts = site.gateway.receipts = ReceiptLedger(has_storage=True)
    site.restart_gateway()
    site.run_for(40, step=1)
    assert list_received_indices(site) == [0, 0]
    receipts.mark_stored(receipts.list_queued_ids())
    run_until_delivered(site, node, timeout=31)


def test_readings_that_overflow_the_storage_queue_are_resent_only_after_it_recovers(site):
    receipts = site.gateway.receipts = ReceiptLedger(has_storage=True)
    receipts.is_overflowing = True
    node = add_node(site)
    send_readings(site, node, range(3), 60)
    assert len(site.get_recorded_packets("up", kind=PacketKind.READING)) == 3
    receipts.mark_stored([])
    site.run_for(31, step=1)
    assert len(receipts.list_queued_ids()) == 3


def test_gateway_without_receipts_gets_each_reading_once_and_in_order(site, monkeypatch):
    monkeypatch.setattr(sessions, "Receipt", Pong)
    node = add_node(site)
    send_readings(site, node, range(2), 10)
    site.intercept = drop_all_packets
    send_readings(site, node, range(2, 500), 1)
    site.restart_gateway()
    site.intercept = deliver_unchanged
    send_readings(site, node, range(500, 520), 1)
    run_until_delivered(site, node, timeout=30)
    assert list_received_indices(site) == list(range(520))
    assert not any(event.reading_id for event in site.get_events(ReadingReceived))
