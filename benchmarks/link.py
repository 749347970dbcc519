"""CPU cost of the link and the gateway engine, without a broker or a database."""

import argparse
import json
import os
import statistics
import time

from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.endpoints.appliance import ApplianceEndpoint
from lipgate_link.endpoints.sender import SenderEndpoint
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.node import HEARTBEAT_INTERVAL_S, Node
from lipgate_link.protocol.header import KIND_OFFSET, PacketKind

READING_ROUNDS = 10
BURST_PACKETS = 1000  # the gateway's default burst limit
FLOOD_PACKETS = 5000
STREAM_COUNT = 50
CHUNKS_PER_STREAM = 100
CHUNK_BYTES = 640  # 20 ms at 16 kHz


def process_packets(gateway, packets, now):
    """Return the gateway's CPU time in seconds, and its replies."""
    replies = []
    start_time = time.process_time()
    for packet in packets:
        replies += gateway.receive_packet(packet, now)[1]
    return time.process_time() - start_time, replies


def measure_us_per_packet(gateway, packets, now):
    cpu_seconds, _ = process_packets(gateway, packets, now)
    return cpu_seconds / len(packets) * 1e6


def exchange_until_idle(gateway, endpoints, now):
    """Poll `endpoints`, and exchange packets until none is left. Return the gateway's CPU time in seconds."""
    for endpoint in endpoints.values():
        endpoint.poll(now)
    total_cpu_seconds = 0.0
    while packets := [packet for endpoint in endpoints.values() for packet in endpoint.outgoing()]:
        cpu_seconds, replies = process_packets(gateway, packets, now)
        total_cpu_seconds += cpu_seconds
        for reply in replies:
            endpoints[reply.device_name].receive(reply.data, now)
    return total_cpu_seconds


def generate_readings(nodes, now):
    for node in nodes:
        node.read({"temperature": 21.5, "humidity": 40.0}, now)
    return [packet for node in nodes for packet in node.outgoing()]


def measure_fleet(node_count):
    records = [DeviceRecord(f"node-{index}", "node", generate_key()) for index in range(node_count)]
    nodes = {record.name: Node(Bundle(record.name, "node", record.key), 0, watch=False) for record in records}
    exchange_until_idle(GatewayEngine(records), nodes, 0)

    gateway = GatewayEngine(records)  # a restart, which each node detects with its next ping
    now = HEARTBEAT_INTERVAL_S + 1
    rejoin_cpu_seconds = exchange_until_idle(gateway, nodes, now)
    assert all(node.channel.join_count == 2 for node in nodes.values())

    reading_costs_us = []
    for _ in range(READING_ROUNDS):
        now += 1
        readings = generate_readings(nodes.values(), now)
        reading_costs_us.append(measure_us_per_packet(gateway, readings, now))

    now += 1
    flood = [
        packet for _ in range(BURST_PACKETS + FLOOD_PACKETS) for packet in generate_readings([nodes["node-0"]], now)
    ]
    process_packets(gateway, flood[:BURST_PACKETS], now)
    forged = [packet[:-1] + bytes([packet[-1] ^ 1]) for packet in readings]
    garbage = [os.urandom(64) for _ in readings]
    return {
        "nodes": node_count,
        "rejoin_cpu_s": rejoin_cpu_seconds,
        "reading_bytes": len(readings[0]),
        "reading_us": statistics.median_high(reading_costs_us),
        "flood_us": measure_us_per_packet(gateway, flood[BURST_PACKETS:], now),
        "forged_us": measure_us_per_packet(gateway, forged, now),
        "garbage_us": measure_us_per_packet(gateway, garbage, now),
    }


def measure_speech():
    voice_record = DeviceRecord("voice", "voice", generate_key(), {"*": "normal"}, unwitnessed=True)
    lobby_record = DeviceRecord("lobby", "appliance", generate_key())
    gateway = GatewayEngine([voice_record, lobby_record])
    sender = SenderEndpoint(Bundle("voice", "voice", voice_record.key))
    appliance = ApplianceEndpoint(Bundle("lobby", "appliance", lobby_record.key))
    exchange_until_idle(gateway, {"voice": sender, "lobby": appliance}, 0)

    stream_ids = [sender.start_stream("lobby", 16000, 0) for _ in range(STREAM_COUNT)]
    _, starts = process_packets(gateway, sender.outgoing(), 0)
    assert [packet.data[KIND_OFFSET] for packet in starts] == [PacketKind.START] * STREAM_COUNT
    for stream_id in stream_ids * CHUNKS_PER_STREAM:
        sender.write_audio(stream_id, bytes(CHUNK_BYTES), 0)
    cpu_seconds, chunks = process_packets(gateway, sender.outgoing(), 0)
    assert len(chunks) == CHUNKS_PER_STREAM * STREAM_COUNT
    return {"chunk_us": cpu_seconds / len(chunks) * 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {name: round(value, 2) for name, value in (measure_fleet(args.nodes) | measure_speech()).items()}
    print(json.dumps(results) if args.json else "\n".join(f"{name:14} {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
