import gzip
import json
import random
from datetime import UTC, datetime

import pytest

from lipgate.cli import main

START_TIME = 1_700_000_000
ATTACK_ROUND = 50
NODE_NAMES = [str(number) for number in range(1, 10)]
LINK_HEADER = ("t", "observer", "sender", "rssi_dbm")
READING_HEADER = ("t", "node", "temperature", "light")


def get_rssi_change(attack, observer):
    changes = {"power": 4, "move": (-9, 6, -6, 9)[int(observer) % 4], "slander": 10 if observer in ("1", "2") else 0}
    return changes.get(attack, 0)


def generate_traces(attack="", round_count=75, period=60):
    """Return link and reading rows, with headers, for nine fully connected nodes. Node 7 attacks from ATTACK_ROUND."""
    rng = random.Random(0)
    baselines = {frozenset((first, second)): rng.randint(-80, -45) for first in NODE_NAMES for second in NODE_NAMES}
    links = [LINK_HEADER]
    readings = [READING_HEADER]
    for round_index in range(round_count):
        for phase in (0, 0.5):
            for sender in NODE_NAMES:
                active_attack = attack if sender == "7" and round_index >= ATTACK_ROUND else ""
                if phase and active_attack != "rate":
                    continue
                time = START_TIME + period * (round_index + phase + int(sender) / 100)
                temperature = 20 + round_index / 30 + rng.gauss(2 if active_attack == "offset" else 0, 0.05)
                readings.append((time, sender, round(temperature, 2), rng.randint(0, 900)))
                for observer in NODE_NAMES:
                    if observer != sender and rng.random() > 0.05:
                        mean_rssi = baselines[frozenset((observer, sender))] + get_rssi_change(active_attack, observer)
                        row = (time, observer, sender, round(rng.gauss(mean_rssi, 0.7)))
                        links += [row, row] if rng.random() < 0.2 else [row]
    return links, readings


def generate_links(attack="", round_count=75):
    return generate_traces(attack, round_count)[0]


def format_csv(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def transform_times(rows, transform):
    return [rows[0], *((transform(time), *cells) for time, *cells in rows[1:])]


def format_date(time, date_format):
    return datetime.fromtimestamp(time, UTC).strftime(date_format)


@pytest.fixture
def run_replay(tmp_path, capsys):
    """Runs the command on tables of rows or bytes. Returns stderr on failure, else the parsed JSON or the text."""

    def run_command(*tables, options=("--json",), suffix=".csv"):
        paths = [tmp_path / f"{name}{suffix}" for name in ("links", "readings")[: len(tables)]]
        for path, table in zip(paths, tables, strict=True):
            path.write_bytes(table if isinstance(table, bytes) else format_csv(table).encode())
        exit_status = main(["replay", *map(str, [*paths, *options])])
        stdout, stderr = capsys.readouterr()
        if exit_status:
            return stderr
        return json.loads(stdout) if "--json" in options else stdout

    return run_command


@pytest.mark.parametrize("attack", ["", "slander"])
def test_clean_trace_flags_no_node_even_with_two_false_reporters(run_replay, attack):
    result = run_replay(*generate_traces(attack))
    assert result["verdicts"] == []
    assert result["states"] == dict.fromkeys(NODE_NAMES, "trusted")


@pytest.mark.parametrize("period", [5, 900])
@pytest.mark.parametrize(
    ("attack", "expected_text"),
    [("power", "4 dB louder"), ("move", "moved"), ("offset", "temperature is"), ("rate", "it sends every")],
)
def test_attack_is_detected_within_20_rounds_of_trace_time(run_replay, attack, expected_text, period):
    result = run_replay(*generate_traces(attack, period=period))
    changes = result["verdicts"]
    assert result["round_seconds"] == period
    assert {change["node"] for change in changes} == {"7"}
    assert changes[0]["state"] == "suspect"
    assert 0 < (changes[0]["t"] - START_TIME) / period - ATTACK_ROUND <= 20
    assert any(expected_text in reason for change in changes for reason in change["reasons"])


def test_doubled_rate_is_detected_in_either_file_alone(run_replay):
    links, readings = generate_traces("rate")
    assert "more often" in run_replay(links)["verdicts"][0]["reasons"][0]
    assert "every 30 s" in run_replay([LINK_HEADER], readings)["verdicts"][0]["reasons"][0]


def test_spreadsheet_formats_give_the_same_result(run_replay):
    def encode_european_csv(rows):
        table = format_csv([[heading.upper() for heading in rows[0]], *rows[1:]], ";")
        return f"Site log\n\n{table};;;\n".replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig")

    links, readings = generate_traces("offset")
    expected = run_replay(links, readings)
    compressed = [gzip.compress(format_csv(rows).encode()) for rows in (links, readings)]
    assert run_replay(*compressed, suffix=".csv.gz") == expected
    float_names = [(time, float(observer), float(sender), rssi) for time, observer, sender, rssi in links[1:]]
    assert run_replay([LINK_HEADER, *float_names], readings) == expected
    assert run_replay(links, [(*READING_HEADER, "remarks"), *((*row, "checked") for row in readings[1:])]) == expected
    assert run_replay(encode_european_csv(links), encode_european_csv(readings)) == expected


def test_quantities_may_be_on_separate_rows(run_replay):
    _, readings = generate_traces("offset")
    split_rows = [READING_HEADER]
    for time, node, temperature, light in readings[1:]:
        split_rows += [(time, node, "NA", light), (time, node, temperature, "")]
    assert run_replay([LINK_HEADER], split_rows)["verdicts"] == run_replay([LINK_HEADER], readings)["verdicts"] != []


def test_sequence_number_column_flags_no_node(run_replay):
    _, readings = generate_traces()
    rows = [(*READING_HEADER, "seq")]
    for number, row in enumerate(readings[1:], 1):
        rows.append((*row, number + (900 if row[1] == "7" and number > 500 else 0)))
    assert run_replay([LINK_HEADER], rows)["verdicts"] == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_unsupported_encoding_is_refused(run_replay, encoding):
    text = format_csv([*generate_links(round_count=2), (START_TIME + 120, "café", "1", -60)])
    assert "save it as 'CSV UTF-8'" in run_replay(text.encode(encoding))


@pytest.mark.parametrize("digit_count", [2, 6])
def test_rounded_times_are_refused(run_replay, digit_count):
    links, readings = generate_traces(round_count=3)
    error = run_replay(links, transform_times(readings, lambda time: f"{time:.{digit_count}E}"))
    assert "readings.csv, line 2" in error
    assert "rounded by a spreadsheet" in error


def test_initially_missing_quantity_is_evaluated_later(run_replay):
    _, readings = generate_traces("offset")
    blank_rows = [(START_TIME - 60 * minutes, node, "NA", 5) for minutes in range(60, 0, -1) for node in NODE_NAMES]
    assert run_replay([LINK_HEADER], [READING_HEADER, *blank_rows, *readings[1:]])["verdicts"][0]["node"] == "7"


def test_positions_select_the_peers(run_replay, tmp_path):
    path = tmp_path / "positions.csv"
    path.write_text(format_csv([("node", "x", "y"), *((node, node, 0) for node in NODE_NAMES)]))
    output = run_replay(*generate_traces("offset"), options=("--places", path))
    assert "7 is suspect: its temperature" in output
    assert "8 trusted, 1 suspect" in output
    path.write_text("node,x,y\n1,0,0\n1,5,0\n")
    assert "line 3: node '1' already has" in run_replay(*generate_traces(round_count=2), options=("--places", path))
    path.write_text("node,x,y\n")
    assert "lists no node" in run_replay(*generate_traces(round_count=2), options=("--places", path))
    path.write_text("node,x,y\nhall,0,0\n")
    assert "such as 'hall'" in run_replay(*generate_traces(round_count=2), options=("--places", path))


def test_rounded_numeric_name_is_refused(run_replay):
    links = [*generate_links(round_count=2), (START_TIME + 120, "1", "1.23E+15", -60)]
    assert "format its column as text" in run_replay(links)


def test_small_reordering_is_sorted_and_a_trace_sorted_by_node_is_refused(run_replay):
    links = generate_links("power")
    assert run_replay([LINK_HEADER, *reversed(links[1:200]), *links[200:]])["verdicts"][0]["node"] == "7"
    assert "sort the rows by time" in run_replay([LINK_HEADER, *sorted(links[1:], key=lambda row: row[1])])


def test_invalid_row_is_reported_with_its_line_number(run_replay):
    links = generate_links()
    links[3000] = (*links[3000][:3], "invalid")
    assert "links.csv, line 3001" in run_replay(links)


def test_trace_shorter_than_the_learning_phase_is_reported(run_replay):
    assert "24 rounds" in run_replay(generate_links(round_count=10), options=())
    assert "no rows" in run_replay([LINK_HEADER])


def test_gap_of_years_is_skipped(run_replay):
    links = generate_links(round_count=30)
    result = run_replay([*links, *transform_times(links, lambda time: time + 1e9)[1:]])
    assert result["verdicts"] == []
    assert result["rows"] == 2 * (len(links) - 1)


@pytest.mark.parametrize("round_seconds", ["0", "1e-30", "inf", "nan"])
def test_round_length_out_of_range_is_refused(run_replay, round_seconds):
    error = run_replay(generate_links(round_count=2), options=("--round", round_seconds))
    assert "a round must last from 0.001" in error


def test_times_that_cannot_be_seconds_are_refused(run_replay):
    links = generate_links(round_count=5)
    assert "is t in seconds?" in run_replay([*links, (1.7e21, "1", "2", -60)])
    dates_only = transform_times(generate_links(round_count=30), lambda time: "2024-01-31")
    assert "most rows repeat a time" in run_replay(dates_only)
    assert "written as a date?" in run_replay(transform_times(links, lambda time: time / 86400))
    compact_dates = transform_times(links, lambda time: format_date(time, "%Y%m%d%H%M%S"))
    assert "is t in seconds?" in run_replay(compact_dates)


def test_unix_time_in_a_smaller_unit_is_converted_in_each_file(run_replay):
    links, readings = (transform_times(rows, round) for rows in generate_traces("offset"))
    expected = run_replay(links, readings)
    for link_scale, reading_scale in (1, 10**3), (10**6, 10**9):
        scaled_links = transform_times(links, link_scale.__mul__)
        assert run_replay(scaled_links, transform_times(readings, reading_scale.__mul__)) == expected


@pytest.mark.parametrize("options", [(), ("--round", 900)])
def test_spreadsheet_serial_dates_are_refused_in_either_file(run_replay, options):
    links, readings = generate_traces(round_count=3, period=900)
    serial_links, serial_readings = (transform_times(rows, lambda t: 25569 + t / 86400) for rows in (links, readings))
    assert "links.csv, line 2: t = 45244.9 looks like" in run_replay(serial_links, options=options)
    assert "readings.csv, line 2: t = 45244.9 looks like" in run_replay(links, serial_readings, options=options)
    assert run_replay(serial_links, options=("--round", 0.0104, "--json"))["rows"] == len(links) - 1


def test_dates_without_seconds_are_refused_only_if_they_merge_rows(run_replay):
    def drop_seconds(rows):
        return transform_times(rows, lambda time: format_date(time, "%Y-%m-%d %H:%M"))

    links, readings = generate_traces(round_count=30, period=20)
    assert "links.csv, line 2: most rows repeat a time" in run_replay(drop_seconds(links), options=("--round", 20))
    assert "readings.csv, line 2: most rows repeat a time" in run_replay(links, drop_seconds(readings))
    slow_traces = map(drop_seconds, generate_traces(round_count=30, period=300))
    assert run_replay(*slow_traces)["states"] == dict.fromkeys(NODE_NAMES, "trusted")


@pytest.mark.parametrize(
    ("shift_s", "expected_text"), [(-START_TIME, "the same time base"), (3600, "+1 h"), (-19800, "-5.5 h")]
)
def test_files_on_different_time_bases_are_refused(run_replay, shift_s, expected_text):
    links, readings = generate_traces(round_count=30, period=900)
    assert expected_text in run_replay(links, transform_times(readings, lambda time: time + shift_s))


def test_files_that_overlap_partly_are_evaluated_with_a_warning(tmp_path, capsys):
    links, readings = generate_traces(round_count=30)
    (tmp_path / "links.csv").write_text(format_csv(links))
    (tmp_path / "readings.csv").write_text(format_csv(readings[:100]))
    assert main(["replay", str(tmp_path / "links.csv"), str(tmp_path / "readings.csv")]) == 0
    assert "and the readings 2023-11-14 22:13 UTC to 2023-11-14 22:23 UTC" in capsys.readouterr().err


def test_names_that_differ_only_in_case_are_refused(run_replay):
    error = run_replay([LINK_HEADER, (0, "N01", "N02", -60)], [READING_HEADER, (0, "n01", 20, 5)])
    assert "'N01' and 'n01' differ only in letter case" in error


def test_name_ending_in_point_zero_is_the_same_node_in_both_columns(run_replay):
    rows = [
        (time, f"2.{int(observer) - 1}", f"2.{int(sender) - 1}", rssi)
        for time, observer, sender, rssi in generate_links(round_count=30)[1:]
    ]
    assert len(run_replay([LINK_HEADER, *rows])["states"]) == len(NODE_NAMES)
