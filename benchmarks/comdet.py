"""ComDet's benchmarks: simulated fleets, real traces, a comparison with two other detectors, and speed.

    python benchmarks/comdet.py simulated --seeds 20 --nodes 100 --strength random
    python benchmarks/comdet.py month
    python benchmarks/comdet.py limits fit --data DATA/radio --charts docs/images

ComDet was tuned on seeds below 5000, and with the real traces in view. These runs use seeds from 7000. With
`--keep FILE`, simulations whose results are already in the file are not run again.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import median

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import comdet_month
import comdet_rivals
import comdet_traces
import numpy as np

from lipgate_sim.attacks import ATTACK_TYPES
from lipgate_sim.model.environment import Environment
from lipgate_sim.reporting.charts import CHART_HEIGHT_PX, CHART_WIDTH_PX, render_line_chart
from lipgate_sim.runners.virtual_time import Simulation
from lipgate_sim.scenario import ATTACK_CHOICES, Scenario

FIRST_SEED = 7000
COUNT_KEYS = ("compromised", "detected", "honest", "falsely_accused", "falsely_quarantined")
DETECTED_COLUMN = 1
FALSE_POSITIVE_COLUMN = 2
LIBRARY_NODE_COUNT = 19
LIBRARY_ROUND_COUNT = 720
MIN_LINK_COVERAGE = 0.6  # fraction of minutes with a packet


def run_scenario(args, **options):
    """Return one scenario's totals over the seeds."""
    cache = dict(map(json.loads, args.keep.read_text().splitlines())) if args.keep and args.keep.exists() else {}
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
        scenario = Scenario(**{"nodes": args.nodes, "seed": seed, "strength": args.strength} | options)
        cache_key = json.dumps(asdict(scenario))
        if cache_key not in cache:
            result = Simulation(scenario).run()
            quarantined = {change.node for change in result.state_changes if change.state == "quarantined"}
            summary = result.to_summary() | {"falsely_quarantined": len(quarantined.intersection(result.honest_names))}
            cache[cache_key] = {key: summary[key] for key in COUNT_KEYS} | {
                "delays": result.detection_delays,
                "missed": [attack["attack"] for attack in summary["attacks"] if attack["caught"] is None],
            }
            if args.keep:
                with args.keep.open("a") as file:
                    print(json.dumps([cache_key, cache[cache_key]]), file=file)
        runs.append(cache[cache_key])
    delays = [delay for run in runs for delay in run["delays"]]
    totals = {key: sum(run[key] for run in runs) for key in COUNT_KEYS}
    missed = Counter(kind for run in runs for kind in run["missed"])
    return totals | {"delay": median(delays) if delays else None, "missed": dict(missed)}


def measure_simulated_attacks(args):
    results = {attack: run_scenario(args, attack=attack) for attack in args.attacks if attack != "collude"}
    if "collude" in args.attacks:
        results["collude"] = run_scenario(args, attack="slander", compromised=0.2)
    return results


def measure_month(args):
    return {f"seed {FIRST_SEED}": comdet_month.run_honest_building(FIRST_SEED, args.days)}


def measure_limits(args):
    """Sweep four parameters. Each point is `[x, % detected, % false positives]`."""

    def measure_point(x, **options):
        totals = run_scenario(args, **options)
        detected_percent = 100 * totals["detected"] / max(totals["compromised"], 1)
        return [x, round(detected_percent, 1), round(100 * totals["falsely_accused"] / totals["honest"], 2)]

    def sweep_strength(kind):
        neutral_strength = 1 if kind == "flood" else 0
        span = ATTACK_TYPES[kind].default_strength - neutral_strength
        return [
            measure_point(100 * fraction, attack=kind, strength=neutral_strength + fraction * span)
            for fraction in (0.25, 0.5, 0.75, 1)
        ]

    def sweep_colluders(victim_count):
        return [
            measure_point(100 * fraction, attack="slander", compromised=fraction, strength=victim_count)
            for fraction in (0.1, 0.2, 0.3, 0.4, 0.5)
        ]

    curves = {
        "strength": {kind: sweep_strength(kind) for kind in ("power", "falsify", "drift", "flood", "drop")},
        "neighbours": {
            kind: [measure_point(count, attack=kind, neighbours=count) for count in (3, 5, 8, 12, 16)]
            for kind in ("power", "move")
        },
        "loss": {"mixed": [measure_point(100 * loss, loss=loss) for loss in (0, 0.3, 0.5, 0.65, 0.8)]},
        "colluders": {"3 victims each": sweep_colluders(3), "1 victim each": sweep_colluders(1)},
    }

    def get_lines(sweep, column=DETECTED_COLUMN):
        return {label: [(point[0], point[column]) for point in points] for label, points in curves[sweep].items()}

    loss_lines = {
        "detected": get_lines("loss")["mixed"],
        "false positives": get_lines("loss", FALSE_POSITIVE_COLUMN)["mixed"],
    }
    colluder_lines = get_lines("colluders", FALSE_POSITIVE_COLUMN)
    save_charts(
        args,
        "comdet-limits.svg",
        render_line_chart("Detected, %", "strength, % of the default", get_lines("strength"), 100),
        render_line_chart("Detected, %", "neighbours of an inner node", get_lines("neighbours"), 100),
        render_line_chart("Mixed attacks, %", "packets lost, %", loss_lines, 100),
        render_line_chart("False positives from false reports, %", "colluders, % of the fleet", colluder_lines),
    )
    return curves


def save_charts(args, file_name, *charts):
    """Write the charts in two columns, if `--charts` is given."""
    if not args.charts:
        return
    groups = "".join(
        f'<g transform="translate({CHART_WIDTH_PX * (index % 2)} {CHART_HEIGHT_PX * (index // 2)})">{chart}</g>'
        for index, chart in enumerate(charts)
    )
    width = 2 * CHART_WIDTH_PX
    height = CHART_HEIGHT_PX * len(charts) // 2
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    (args.charts / file_name).write_text(f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{groups}</svg>\n', "utf-8")


def tabulate_rssi(trace):
    """Return the RSSI with shape (minute, link), NaN where no packet was received."""
    minutes = ((trace.links[:, 0] - trace.times[0] + 30) // 60).astype(int)
    rssi = np.full((minutes.max() + 1, comdet_traces.MAX_NODE_ID**2), np.nan)
    rssi[minutes, comdet_traces.compute_link_ids(trace.links)] = trace.links[:, 3]
    return rssi[:, np.isfinite(rssi).mean(axis=0) > MIN_LINK_COVERAGE]


def measure_channel_fit(args):
    """Compare the simulated and real RSSI: RMS change by time lag, and the frequency of one-minute jumps."""
    channel = Environment(36, 0, 2000).channel
    simulated_rssi = []
    for _ in range(LIBRARY_ROUND_COUNT):
        channel.advance_round()
        simulated_rssi.append(np.rint(channel.rssi))
    sources = {
        "simulator": np.array(simulated_rssi),
        "library by day": tabulate_rssi(comdet_traces.load_library_by_day(args.data)),
        "library by night": tabulate_rssi(comdet_traces.load_library(args.data)),
    }
    drifts = {}
    jumps = {}
    for name, rssi in sources.items():
        drifts[name] = [
            (lag, round(np.nanmean((rssi[lag:] - rssi[:-lag]) ** 2) ** 0.5, 2)) for lag in (1, 4, 16, 32, 64, 120)
        ]
        steps = np.abs(np.diff(rssi, axis=0))
        steps = steps[np.isfinite(steps)]
        jumps[name] = [(min_db, round(100 * np.mean(steps >= min_db), 2)) for min_db in (1, 2, 3, 5, 10)]
    save_charts(
        args,
        "radio-fit.svg",
        render_line_chart("Change in RSSI, dB rms", "minutes apart", drifts),
        render_line_chart("Minutes with a jump, %", "of at least this many dB", jumps),
    )
    return {"rms_db_by_minutes": drifts, "percent_of_jumps_by_db": jumps}


def measure_real_traces(args):
    results = {}
    clean_traces = comdet_traces.load_clean_traces(args.data)
    for name, trace in clean_traces.items():
        result = trace.run_comdet()
        results[name] = {
            "nodes": len(trace.nodes),
            "nodes_ever_suspect": len({change.node for change in result.trust_losses}),
            "quarantines": sum(change.state == "quarantined" for change in result.trust_losses),
            "percent_distrusted": round(100 * comdet_traces.compute_distrusted_fraction(result, trace), 2),
        }
    for kind, node, start_time, trace in comdet_traces.generate_injections(clean_traces["library"].slice_time(0.5, 1)):
        trust_losses = trace.run_comdet().trust_losses
        attackers = comdet_traces.select_false_reporters(trace, node) if kind == "slander" else [node]
        attacker_names = set(map(str, attackers))
        delays = [
            (change.timestamp - start_time) / comdet_traces.ROUND_SECONDS
            for change in trust_losses
            if change.node in attacker_names
        ]
        totals = results.setdefault(kind, {"runs": 0, "detected": 0, "longest_delay": 0, "false_positives": 0})
        totals["runs"] += 1
        totals["detected"] += bool(delays and delays[0] > 0)
        totals["longest_delay"] = max(totals["longest_delay"], round(float(delays[0])) if delays else 0)
        totals["false_positives"] += len({change.node for change in trust_losses} - attacker_names)
    return results


def measure_rival_detectors(args):
    return comdet_rivals.compare_detectors(comdet_traces.load_clean_traces(args.data))


def measure_process(*arguments):
    """Return the CPU time and peak memory of one `lipgate` process."""
    process = subprocess.Popen([sys.executable, "-m", "lipgate", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"lipgate {arguments[0]} failed with wait status {status}")
    return {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2), "rss_mb": round(usage.ru_maxrss / 1024)}


def write_synthetic_traces(links_path, readings_path, round_count):
    """Write traces shaped like the library's: fully connected nodes, with two quantities each."""
    rng = random.Random(0)
    with links_path.open("w") as links_file, readings_path.open("w") as readings_file:
        links_file.write("t,observer,sender,rssi_dbm\n")
        readings_file.write("t,node,temperature,humidity\n")
        for packet_index in range(round_count * LIBRARY_NODE_COUNT):
            timestamp = 1.2e9 + packet_index * 60 / LIBRARY_NODE_COUNT
            sender = packet_index % LIBRARY_NODE_COUNT
            readings_file.write(f"{timestamp:.3f},{sender},{rng.gauss(21, 0.05):.2f},{rng.gauss(50, 0.1):.2f}\n")
            for observer in range(LIBRARY_NODE_COUNT):
                rssi = round(rng.gauss(-40 - sender - observer, 0.7))
                if observer != sender:
                    links_file.write(f"{timestamp:.3f},{observer},{sender},{rssi}\n")


def measure_speed(args):
    results = {}
    for scale in args.scales:
        with tempfile.TemporaryDirectory() as directory:
            links_path = Path(directory, "links.csv")
            readings_path = Path(directory, "readings.csv")
            write_synthetic_traces(links_path, readings_path, LIBRARY_ROUND_COUNT * scale)
            usage = measure_process("replay", links_path, readings_path, "--json")
        row_count = LIBRARY_ROUND_COUNT * scale * LIBRARY_NODE_COUNT**2
        results[f"replay of {row_count} rows"] = usage | {"rows_per_second": round(row_count / usage["cpu_seconds"])}
        node_count = 1000 * scale
        usage = measure_process("simulate", "--nodes", node_count, "--rounds", args.rounds)
        results[f"{node_count} nodes, {args.rounds} rounds"] = usage
    return results


BENCHMARKS = {
    "simulated": measure_simulated_attacks,
    "month": measure_month,
    "limits": measure_limits,
    "speed": measure_speed,
    "fit": measure_channel_fit,
    "traces": measure_real_traces,
    "rivals": measure_rival_detectors,
}


def main():
    attack_choices = [*ATTACK_CHOICES, "collude"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", default=["simulated", "speed"], help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--data", type=Path, help="the directory of radio traces, for fit, traces and rivals")
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--strength", choices=["random"], help="default: each attack's default")
    parser.add_argument("--days", type=int, default=30, help="for month")
    parser.add_argument("--attacks", nargs="+", default=attack_choices, choices=attack_choices)
    parser.add_argument("--scales", type=int, nargs="+", default=[1], help="for speed; 1 10 shows how it scales")
    parser.add_argument("--rounds", type=int, default=200, help="for speed")
    parser.add_argument("--keep", type=Path, metavar="FILE")
    parser.add_argument("--charts", type=Path, metavar="DIRECTORY")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown_names := set(args.benchmarks) - set(BENCHMARKS):
        parser.error(f"no benchmark named {unknown_names.pop()}")
    if not args.data and {"fit", "traces", "rivals"} & set(args.benchmarks):
        parser.error("fit, traces and rivals need --data")
    start_time = time.process_time()
    results = {name: BENCHMARKS[name](args) for name in args.benchmarks}
    if args.json:
        print(json.dumps(results))
        return
    for name, rows in results.items():
        print(name, *(f"  {label}: {json.dumps(row)}" for label, row in rows.items()), sep="\n")
    print(f"{time.process_time() - start_time:.0f} s of CPU")


if __name__ == "__main__":
    main()
