"""A run as one self-contained HTML page without scripts: map, curves, timeline and evidence."""

from html import escape

from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_sim.attacks import ATTACK_TYPES
from lipgate_sim.model.environment import Environment
from lipgate_sim.reporting.charts import ChartPoints, render_line_chart
from lipgate_sim.reporting.scoring import DetectionResult, SimulationResult

STATE_COLOURS = {"trusted": "#8fb9a8", "suspect": "#e9a820", "quarantined": "#c8372d", "intruder": "#6a4fc9"}
UNDETECTED_COLOUR = "#ccc"
MAX_TABLE_ROWS = 200
CURVE_INTERVALS = 200
TIMELINE_WIDTH_PX = 1020
TIMELINE_LABEL_WIDTH_PX = 170
TIMELINE_BAR_WIDTH_PX = 820
TIMELINE_ROW_HEIGHT_PX = 18
TIMELINE_TICK_INTERVALS = 4
STYLESHEET = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
section { max-width: 480px }
svg { max-width: 100%; height: auto } .columns { display: flex; flex-wrap: wrap; gap: 1rem 2rem }
table { border-collapse: collapse; width: 100% } td, th { text-align: left; padding: .2rem .8rem .2rem 0 }
tr { border-top: 1px solid #ddd; vertical-align: top } td:not(:last-child) { white-space: nowrap }
span { white-space: nowrap }
i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin: 0 .3em 0 .8em }
"""


def render_report(environment: Environment, result: SimulationResult) -> str:
    scenario = result.scenario
    title = f"{scenario.nodes} nodes, {scenario.loss:.0%} loss, attack {scenario.attack}, seed {scenario.seed}"
    legend = "".join(
        f'<span><i style="background:{colour}"></i>{state}</span> ' for state, colour in STATE_COLOURS.items()
    )
    detections = sorted(
        result.detections, key=lambda detection: (detection.detection_round is not None, detection.start_round)
    )[:MAX_TABLE_ROWS]
    truncation_note = ""
    if len(result.detections) > MAX_TABLE_ROWS:
        truncation_note = f"<p>The first {MAX_TABLE_ROWS} attacks are shown, missed ones first.</p>"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>ComDet: {escape(title)}</title><style>{STYLESHEET}</style>
<h1>{escape(title)}</h1><p><b>{escape(result.format_headline())}</b></p>
<div class="columns"><section><h2>Map</h2>{_render_map(environment, result)}
<p>The worst state of each node:{legend}<br>
A ring marks a node that was attacked; a line, where its radio went; a cross, a radio with no key.</p>
</section><section><h2>Curves</h2>{_render_curves(result)}</section></div>
<h2>Timeline</h2><p>Grey: an undetected attack.</p>{_render_timeline(result, detections)}{truncation_note}
<h2>Evidence</h2>{_render_evidence_table(result, detections)}
</html>
"""


def _render_evidence_table(result: SimulationResult, detections: list[DetectionResult]) -> str:
    rows: list[tuple[object, ...]] = []
    for detection in detections:
        detection_round = "missed" if detection.detection_round is None else detection.detection_round
        rows.append((detection.node, detection.attack, detection.start_round, detection_round, detection.reason))
    for change in result.false_positives[:MAX_TABLE_ROWS]:
        change_round = round(change.timestamp / result.round_seconds)
        rows.append((change.node, "honest", "", change_round, "; ".join(change.reasons)))
    header = "<tr><th>Node</th><th>Attack</th><th>Started</th><th>Detected</th><th>Reason</th></tr>"
    body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table>{header}{body}</table>"


def _render_map(environment: Environment, result: SimulationResult) -> str:
    worst_states = dict.fromkeys((alarm.node for alarm in result.alarms), "intruder")
    for distrusted_state in DISTRUSTED_STATES:  # in ascending severity
        worst_states |= {
            change.node: change.state for change in result.state_changes if change.state == distrusted_state
        }
    attack_kinds = {detection.node: detection.attack for detection in result.detections}
    enrolled_names = {*result.honest_names, *attack_kinds}
    elements = []
    for index, name in enumerate(environment.names):
        x, y = environment.positions[index]
        if name not in enrolled_names:
            elements.append(f'<text x="{x:.1f}" y="{y + 1:.1f}" font-size="3.5" text-anchor="middle">×</text>')
            continue
        radio = environment.behaviours[index].radio
        if radio != index:
            radio_x, radio_y = environment.channel.positions[radio]
            path = f"M{x:.1f} {y:.1f}L{radio_x:.1f} {radio_y:.1f}"
            elements.append(f'<path d="{path}" stroke="#222" stroke-width=".25"/>')
        state = worst_states.get(name, "trusted")
        stroke = ' stroke="#222" stroke-width=".45"' if name in attack_kinds else ""
        tooltip = f"<title>{name}: {attack_kinds.get(name, 'honest')}, {state}</title>"
        elements.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="1.4" fill="{STATE_COLOURS[state]}"{stroke}>{tooltip}</circle>'
        )
    width, height = environment.floor_size + 2
    attributes = f'viewBox="-1 -1 {width:g} {height:g}" width="480" style="background:#f6f6f3"'
    return f'<svg role="img" aria-label="Map" {attributes}>{"".join(elements)}</svg>'


def _render_curves(result: SimulationResult) -> str:
    round_count = result.scenario.rounds
    sample_rounds = sorted({round(round_count * step / CURVE_INTERVALS) for step in range(CURVE_INTERVALS + 1)})

    def count_cumulatively(event_rounds: list[float]) -> ChartPoints:
        return [(limit, sum(event_round <= limit for event_round in event_rounds)) for limit in sample_rounds]

    counts = {
        "attacks started": count_cumulatively([detection.start_round for detection in result.detections]),
        "detected": count_cumulatively(
            [detection.detection_round for detection in result.detections if detection.detection_round is not None]
        ),
        "false positives": count_cumulatively(
            [change.timestamp / result.round_seconds for change in result.false_positives]
        ),
    }
    delay_distribution = [(0.0, 0.0)]
    for count, delay in enumerate(sorted(result.detection_delays), 1):
        delay_distribution.append((float(delay), 100 * count / len(result.detections)))
    delay_chart = render_line_chart("Detected, %", "rounds since the attack began", {"": delay_distribution}, y_max=100)
    return f"{render_line_chart('Nodes', 'round', counts)}<br>{delay_chart}"


def _list_timeline_spans(result: SimulationResult, name: str, attack: str, start_round: int) -> list[tuple[float, str]]:
    """Return the first round and the colour of each span of a node's bar, in order."""
    spans = [(0.0, STATE_COLOURS["trusted"]), (start_round, UNDETECTED_COLOUR)]
    for change in result.state_changes:
        if change.node == name and change.state in STATE_COLOURS:
            change_round = change.timestamp / result.round_seconds
            is_undetected = change.state == "trusted" and change_round >= start_round
            spans.append((change_round, UNDETECTED_COLOUR if is_undetected else STATE_COLOURS[change.state]))
    if attack in ATTACK_TYPES and ATTACK_TYPES[attack].is_keyless:
        alarm_rounds = [alarm.timestamp / result.round_seconds for alarm in result.alarms if alarm.node == name]
        spans += [(alarm_round, STATE_COLOURS["intruder"]) for alarm_round in alarm_rounds]
    return sorted(spans)


def _render_timeline(result: SimulationResult, detections: list[DetectionResult]) -> str:
    round_count = result.scenario.rounds
    rows = [(detection.node, detection.attack, detection.start_round) for detection in detections]
    rows += [(change.node, "honest", round_count) for change in result.false_positives[:MAX_TABLE_ROWS]]
    elements = []
    for row_index, (name, attack, start_round) in enumerate(rows):
        top = TIMELINE_ROW_HEIGHT_PX * row_index
        elements.append(f'<text x="0" y="{top + 12}">{name} {attack}</text>')
        for span_round, colour in _list_timeline_spans(result, name, attack, start_round):
            offset = TIMELINE_BAR_WIDTH_PX * min(span_round / round_count, 1)
            elements.append(  # extends to the right edge, and later spans paint over it
                f'<rect x="{TIMELINE_LABEL_WIDTH_PX + offset:.0f}" y="{top + 2}"'
                f' width="{TIMELINE_BAR_WIDTH_PX - offset:.0f}" height="12" fill="{colour}"/>'
            )
    bottom = TIMELINE_ROW_HEIGHT_PX * len(rows)
    for tick in range(TIMELINE_TICK_INTERVALS + 1):
        x = TIMELINE_LABEL_WIDTH_PX + TIMELINE_BAR_WIDTH_PX * tick / TIMELINE_TICK_INTERVALS
        label = round_count * tick // TIMELINE_TICK_INTERVALS if tick else "round 0"
        elements.append(f'<text x="{x:.0f}" y="{bottom + 16}" text-anchor="middle">{label}</text>')
    attributes = f'viewBox="0 0 {TIMELINE_WIDTH_PX} {bottom + 22}" width="{TIMELINE_WIDTH_PX}" font-size="13"'
    return f'<svg role="img" aria-label="Timeline" {attributes}>{"".join(elements)}</svg>'
