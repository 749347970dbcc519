"""CPU cost of the dashboard's HTTP requests, on a gateway that has learnt a simulated fleet under attack."""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import asynccontextmanager

import aiohttp

from lipgate_gateway import setup
from lipgate_gateway.daemon import Daemon
from lipgate_sim.runners.virtual_time import Simulation
from lipgate_sim.scenario import Scenario

REQUESTS_PER_PATH = 10


@asynccontextmanager
async def run_simulated_gateway(node_count):
    """Yield a daemon that uses a finished simulation's base station, with its clock stopped at the simulation's end."""
    simulation = Simulation(Scenario(node_count, attack="power", compromised=0.01, rounds=75))
    simulation.run()
    environment = simulation.environment
    devices = [{"name": name, "place": environment.get_position(index)} for index, name in enumerate(environment.names)]
    with tempfile.TemporaryDirectory() as path:
        directory = setup.create(path, listen="127.0.0.1:0", web="127.0.0.1:0")
        async with Daemon(directory, clock=lambda: simulation.now) as daemon:
            await daemon.call("enrol", devices=devices)
            daemon.runtime.engine.base_station = simulation.base_station
            for index, name in enumerate(environment.names):
                values = {"temperature": environment.temperatures[index]}
                daemon.runtime.devices.latest_samples[name] = (time.time(), "trusted", values)
            yield daemon


async def measure_request(session, url):
    start_cpu_s = time.process_time()
    for _ in range(REQUESTS_PER_PATH):
        response = await session.get(url)
        body = await response.read()
    cpu_s = (time.process_time() - start_cpu_s) / REQUESTS_PER_PATH
    return {"cpu_ms": round(1000 * cpu_s, 1), "kb": round(len(body) / 1000, 1)}


async def measure_routes(node_count):
    async with run_simulated_gateway(node_count) as daemon:
        node_name = daemon.runtime.devices.list_names()[0]
        urls = ["/api/nodes", "/api/status", f"/api/node?name={node_name}", "/api/nodes.csv", "/metrics", "/health"]
        headers = {"Authorization": f"Bearer {daemon.web_server.token}"}
        async with aiohttp.ClientSession(daemon.web_server.origin, headers=headers, raise_for_status=True) as session:
            return {url.partition("?")[0]: await measure_request(session, url) for url in urls}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    print(json.dumps(asyncio.run(measure_routes(args.nodes)), indent=None if args.json else 2))


if __name__ == "__main__":
    main()
