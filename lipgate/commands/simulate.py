"""`lipgate simulate`: run ComDet on a simulated fleet."""

import argparse
import json
from pathlib import Path

from lipgate_errors import InputError

ATTACK_NAMES = "falsify, drift, move, power, flood, drop, reprogram, replay, sybil, impersonate, slander, on-off"
DEFAULT_VIRTUAL_NODE_COUNT = 100
DEFAULT_LIVE_NODE_COUNT = 20


def parse_strength(text: str) -> float | str:
    try:
        return text if text == "random" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is neither a number nor random") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help="default: 100, or 20 for a live fleet")
    add("--loss", type=float, default=0.3, metavar="P", help="fraction of packets lost on each link (default: 0.3)")
    add("--attack", default="mixed", metavar="KIND", help=f"{ATTACK_NAMES}, none, or mixed (the default)")
    add("--compromised", type=float, default=0.1, metavar="FRACTION", help="of the radios (default: 0.1)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same run (default: 0)")
    add("--rounds", type=int, default=200, metavar="N", help="of a minute each (default: 200)")
    add("--strength", type=parse_strength, metavar="X", help="in the attack's unit (dB, °C, metres...), or random")
    add("--neighbours", type=float, default=16, metavar="N", help="in range of an interior node (default: 16)")
    add("--report", type=Path, metavar="FILE.html", help="write a page with the map, timeline and curves")
    add("--broker", metavar="URL", help="run real nodes and a gateway over this MQTT broker, in real time")
    add("--gateway", metavar="DIRECTORY", help="run real nodes against the gateway that is running in this directory")
    add("--round", type=float, default=0.2, metavar="SECONDS", help="round duration with --broker (default: 0.2)")
    add("--json", action="store_true", help="print the result as JSON")


def run_command(args: argparse.Namespace) -> None:
    import logging

    from lipgate_sim.scenario import Scenario

    logging.getLogger("lipgate_link").setLevel(logging.ERROR)  # a connection failure is raised, so do not log it too
    default_node_count = DEFAULT_LIVE_NODE_COUNT if args.broker or args.gateway else DEFAULT_VIRTUAL_NODE_COUNT
    scenario = Scenario(
        nodes=default_node_count if args.nodes is None else args.nodes,
        loss=args.loss,
        attack=args.attack,
        compromised=args.compromised,
        seed=args.seed,
        rounds=args.rounds,
        strength=args.strength,
        neighbours=args.neighbours,
    )
    if args.report and (args.report.is_dir() or not args.report.parent.is_dir()):
        raise InputError(f"cannot write {args.report}: name a file in a directory that exists")
    if args.gateway:
        from lipgate_gateway.folder import Folder
        from lipgate_sim.runners.real_time import run_on_gateway

        environment, result = run_on_gateway(scenario, Folder(args.gateway), args.broker)
    elif args.broker:
        from lipgate_sim.runners.real_time import run_on_broker

        environment, result = run_on_broker(scenario, args.broker, args.round)
    else:
        from lipgate_sim.runners.virtual_time import Simulation

        simulation = Simulation(scenario)
        environment = simulation.environment
        result = simulation.run()
    if args.report:
        from lipgate_sim.reporting.html_report import render_report

        args.report.write_text(render_report(environment, result), encoding="utf-8")
    print(json.dumps(result.to_summary()) if args.json else result.format_text())
