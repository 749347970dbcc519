import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import lipgate_link.watcher
from lipgate_link.watcher import CONTESTED, DROP, ECHO, IDLE, NEW, POWER, RATE, READING, RELAYS, Watcher
from tests.support.programs import require_program


def run_report_script(interpreter):
    command = [interpreter, Path(__file__).with_name("print_reports.py"), Path(lipgate_link.watcher.__file__).parent]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def cpython_output():
    return run_report_script(sys.executable)


def list_findings(report):
    return [findings for _, findings, _, _ in report]


def collect_findings(rssi_values):
    """Return the non-zero findings, by round, for a neighbour that is received once per round."""
    watcher = Watcher("me")
    findings_by_round = {}
    for round_index, rssi in enumerate(rssi_values):
        watcher.hear("n", rssi, round_index, round_index)
        for findings in filter(None, list_findings(watcher.close_round())):
            findings_by_round[round_index] = findings
    return findings_by_round


def test_micropython_gives_the_same_reports(cpython_output):
    assert cpython_output.count("\n") > 1000
    assert run_report_script(require_program("micropython")) == cpython_output


@pytest.mark.parametrize(
    ("name", "expected_finding"),
    [
        ("normal", 0),
        ("heated", READING),
        ("amplified", POWER),
        ("flooding", RATE),
        ("silent", IDLE),
        ("relay", DROP),
        ("unknown", NEW),
        ("replayed", ECHO),
    ],
)
def test_each_anomaly_sets_only_its_own_finding(cpython_output, name, expected_finding):
    anomalies = [
        (int(round_index), int(findings) & ~(RELAYS | CONTESTED))
        for round_index, sender, findings, *_ in map(str.split, cpython_output.splitlines())
        if sender == name and int(round_index) < 90
    ]
    assert not any(findings for round_index, findings in anomalies if round_index < 60)
    assert {findings for _, findings in anomalies} - {0} == {expected_finding} - {0}
    assert sum(findings == expected_finding for _, findings in anomalies) >= 3


def test_single_packet_fade_is_ignored():
    assert not collect_findings(([-60] * 20 + [-85]) * 5)


def test_finding_is_reported_three_times():
    assert collect_findings([-60] * 20 + [-70] * 2 + [-60] * 20) == {21: POWER, 22: POWER, 23: POWER}


def test_margin_scales_with_the_link_deviation():
    step = [-56] * 5
    assert collect_findings([-60] * 40 + step)
    assert not collect_findings([-62, -58] * 20 + step)


def test_lasting_change_becomes_the_baseline():
    assert 50 < max(collect_findings([-60] * 20 + [-70] * 100)) < 70


def test_outage_during_learning_causes_no_rate_finding():
    watcher = Watcher("me")
    for round_index in range(80):
        if not 6 <= round_index <= 21:
            watcher.hear("n", -60, round_index, round_index)
        assert not any(findings & RATE for findings in list_findings(watcher.close_round()))


@pytest.mark.parametrize(("forwarded_of_five", "expected_findings"), [(4, RELAYS), (1, RELAYS | DROP)])
def test_relay_that_drops_from_the_start_is_detected(forwarded_of_five, expected_findings):
    watcher = Watcher("me")
    for round_index in range(60):
        watcher.hear("n", -60, round_index, round_index)
        watcher.handed("n", "other", round_index)
        if round_index % 5 < forwarded_of_five:
            watcher.passed("n", round_index)
        watcher.close_round()
    assert {findings for _ in range(4) for findings in list_findings(watcher.close_round())} == {expected_findings}


def test_link_layer_retransmission_is_not_a_replay():
    watcher = Watcher("me")
    for round_index in range(40):
        watcher.hear("n", -60, round_index, round_index)
        watcher.hear("n", -61, round_index, round_index)
        assert not any(list_findings(watcher.close_round()))


def test_fabricated_names_evict_no_neighbour_and_use_bounded_memory():
    watcher = Watcher("me")

    def measure_memory_after_flood(round_indices):
        for round_index in round_indices:
            watcher.hear("genuine", -60, round_index, round_index)
            for number in range(50):
                watcher.hear(f"fake{round_index}-{number}", -50, number, number)
                watcher.handed("genuine", "fake", number)
            assert len(watcher.close_round()) <= 32
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early_bytes = measure_memory_after_flood(range(60))
        late_bytes = measure_memory_after_flood(range(60, 360))
    finally:
        tracemalloc.stop()
    assert late_bytes < early_bytes + 10_000
    assert watcher.neighbours["genuine"].rssi.sample_count == 8
