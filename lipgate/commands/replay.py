"""`lipgate replay`: run ComDet on recorded CSV files."""

import argparse
import json
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._console import print_error
from lipgate_errors import InputError

if TYPE_CHECKING:
    from lipgate_service.csv_reader import CsvColumn, CsvTable
    from lipgate_sim.replay import ReplayResult
    from lipgate_sim.trace_reader import TraceReader

NUMBER_WITH_UNIT_PATTERN = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+)?\D{0,4}")
TYPE_INFERENCE_ROW_COUNT = 500
MAX_RANGE_DIFFERENCE_ROUNDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("links", type=Path, help="CSV or .csv.gz with t, observer, sender, rssi_dbm, oldest first")
    parser.add_argument("readings", type=Path, nargs="?", help="CSV with t, node and a column for each quantity")
    parser.add_argument("--places", type=Path, metavar="CSV", help="node, x, y and optionally z, in metres")
    parser.add_argument("--round", type=float, metavar="SECONDS", help="default: the typical interval of a link's rows")
    parser.add_argument("--json", action="store_true", help="print the verdicts as JSON")


def run_command(args: argparse.Namespace) -> None:
    from lipgate_service.csv_reader import CsvColumn, CsvTable
    from lipgate_sim.replay import replay_traces
    from lipgate_sim.trace_reader import TraceReader

    time_column = CsvColumn("t", "time", ("time", "timestamp", "datetime"))
    node_column = CsvColumn("node", aliases=("sensor", "device"))
    link_columns = [
        time_column,
        CsvColumn("observer", aliases=("receiver", "dst")),
        CsvColumn("sender", aliases=("src",)),
        CsvColumn("rssi_dbm", "number", ("rssi", "mean_rssi")),
    ]
    link_table = CsvTable(args.links, link_columns)
    reading_trace = None
    quantities = []
    if args.readings:
        quantities = _find_quantities(CsvTable(args.readings, [time_column, node_column], extra_column_kind="text"))
        quantity_columns = [CsvColumn(name, "number", optional=True) for name in quantities]
        reading_table = CsvTable(args.readings, [time_column, node_column, *quantity_columns])
        reading_trace = TraceReader(reading_table.iter_blocks(), reading_table.create_row_error)
    positions = _read_positions(args.places, node_column) if args.places else {}

    link_trace = TraceReader(link_table.iter_blocks(), link_table.create_row_error)
    result = replay_traces(link_trace, reading_trace, [name.lower() for name in quantities], args.round, positions)
    if not result.row_count:
        raise InputError(f"{args.links} has no rows to evaluate")
    if link_trace.row_count and reading_trace and reading_trace.row_count:
        _warn_of_different_ranges(link_trace, reading_trace, result.round_seconds)
    if args.json:
        print(json.dumps(_serialise_result(result)))
    else:
        _print_result(result)


def _warn_of_different_ranges(links: TraceReader, readings: TraceReader, round_seconds: float) -> None:
    difference_s = max(abs(links.first_time - readings.first_time), abs(links.last_time - readings.last_time))
    if difference_s > MAX_RANGE_DIFFERENCE_ROUNDS * round_seconds:
        print_error(
            f"the links cover {links.describe_range()}, and the readings {readings.describe_range()}; "
            "check that both have the same time unit and zone"
        )


def _read_positions(path: Path, node_column: CsvColumn) -> dict[str, tuple[float, float, float]]:
    from lipgate_service.csv_reader import CsvColumn, CsvTable
    from lipgate_sim.replay import MAX_TRACE_NODES

    columns = [node_column, CsvColumn("x", "number"), CsvColumn("y", "number"), CsvColumn("z", "number", optional=True)]
    table = CsvTable(path, columns)
    positions: dict[str, tuple[float, float, float]] = {}
    for line_number, (name, x, y, z) in table.iter_numbered_rows():
        position = (x, y, z or 0.0)
        if positions.setdefault(name, position) != position:
            raise table.create_row_error(line_number, f"node {name[:40]!r} already has another position")
        if len(positions) > MAX_TRACE_NODES:
            raise table.create_row_error(line_number, f"the limit is {MAX_TRACE_NODES:,} nodes")
    if not positions:
        raise InputError(f"{path} lists no node")
    return positions


def _find_quantities(table: CsvTable) -> list[str]:
    """Return the headings of the extra columns, except those whose first rows contain only text, such as remarks."""
    from lipgate_gateway.comdet import classify_quantity
    from lipgate_service.csv_reader import MISSING_VALUE_MARKERS

    rows = list(islice(table, TYPE_INFERENCE_ROW_COUNT))
    quantities = []
    for index, heading in enumerate(table.extra_headings, start=2):  # after t and node
        cells = [row[index] for row in rows if row[index] and row[index].casefold() not in MISSING_VALUE_MARKERS]
        if cells and not any(map(NUMBER_WITH_UNIT_PATTERN.fullmatch, cells)):
            print_error(f"column {heading!r} of {table.path} contains no numbers, and is not evaluated")
            continue
        quantities.append(heading)
        if classify_quantity(heading) is None:
            print_error(f"column {heading!r} of {table.path} is not a spatial quantity, and is not evaluated")
    if not quantities:
        raise InputError(f"{table.path} needs a column of readings beside t and node")
    return quantities


def _serialise_result(result: ReplayResult) -> dict[str, object]:
    return {
        "verdicts": [
            {"node": change.node, "state": change.state, "t": round(change.timestamp, 3), "reasons": change.reasons}
            for change in result.trust_losses
        ],
        "rows": result.row_count,
        "round_seconds": round(result.round_seconds, 3),
        "states": result.states,
    }


def _print_result(result: ReplayResult) -> None:
    from lipgate_gateway.comdet import LEARNING_ROUNDS
    from lipgate_service.logging_setup import escape_unprintable

    for change in result.state_changes:
        reasons = "; ".join(change.reasons)
        print(escape_unprintable(f"t = {change.timestamp:.0f}  {change.node} is {change.state}: {reasons}"))
    state_counts = Counter(result.states.values())
    final_states = ", ".join(f"{count} {state}" for state, count in state_counts.most_common())
    print(
        f"{result.row_count:,} rows in {result.round_count:,} rounds of {result.round_seconds:.3g} s. "
        f"At the end: {final_states}."
    )
    if state_counts["learning"]:
        print(f"A node is evaluated only after it has been observed in {LEARNING_ROUNDS} rounds.")
