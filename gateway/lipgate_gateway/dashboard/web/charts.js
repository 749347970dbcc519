// Charts of a node's readings and RSSI against their baselines. Lengths are in SVG user units.

import { createElement, createMutedText, createSvgElement } from "./dom.js";
import { formatNumber, formatTime } from "./format.js";
import { createDeviceLink } from "./route.js";

const CHART_WIDTH = 380;
const CHART_HEIGHT = 84;
const PLOT_AREA = { left: 46, right: CHART_WIDTH - 6, top: 8, bottom: CHART_HEIGHT - 24 };
const LABEL_OFFSET = 4;

const GAUGE_WIDTH = 120;
const MIN_GAUGE_RANGE_DB = 10;
const GAUGE_PADDING_DB = 2;

// Returns a linear map from `domain` to `range`, or to `fallback` if the domain is a single value.
function createScale([domainStart, domainEnd], [rangeStart, rangeEnd], fallback) {
  if (domainEnd <= domainStart) return () => fallback;
  const slope = (rangeEnd - rangeStart) / (domainEnd - domainStart);
  return (value) => Number((rangeStart + (value - domainStart) * slope).toFixed(1));
}

function createAxisLabel(text, x, y, anchor) {
  return createSvgElement("text", { x, y, "text-anchor": anchor }, text);
}

// Each line segment takes the colour of the trust state at its end.
function createLinesByState(points, scaleX, scaleY) {
  const pathsByState = new Map();
  points.forEach((point, index) => {
    const [start, end] = [points[index - 1] ?? point, point].map(({ time, value }) => [scaleX(time), scaleY(value)]);
    pathsByState.set(point.state, `${pathsByState.get(point.state) ?? ""}M${start}L${end}`);
  });
  return [...pathsByState].map(([state, path]) => createSvgElement("path", { class: `line ${state}`, d: path }));
}

// `points` are {time, value, state}, oldest first. `expected` is the value that the node's peers predict, or null.
export function createReadingChart(quantity, points, expected) {
  const hasExpected = expected != null;
  const values = points.map((point) => point.value).concat(hasExpected ? expected : []);
  const min = Math.min(...values);
  const max = Math.max(...values);
  const startTime = points[0].time;
  const endTime = points.at(-1).time;
  const { left, right, top, bottom } = PLOT_AREA;
  const scaleX = createScale([startTime, endTime], [left, right], right);
  const scaleY = createScale([min, max], [bottom, top], (top + bottom) / 2);
  const createHorizontalLine = (className, value) =>
    createSvgElement("path", { class: className, d: `M${left} ${scaleY(value)}H${CHART_WIDTH}` });

  const caption = createElement(
    "figcaption",
    {},
    createElement("span", {}, `${quantity} `, createElement("b", {}, formatNumber(points.at(-1).value))),
    hasExpected && createMutedText("span", `┄ peers suggest ${formatNumber(expected)}`),
  );
  const chart = createSvgElement(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`,
      role: "img",
      "aria-label": `${quantity}, from ${formatNumber(min)} to ${formatNumber(max)}`,
    },
    [...new Set([min, max])].map((value) => [
      createHorizontalLine("gridline", value),
      createAxisLabel(formatNumber(value), left - LABEL_OFFSET - 1, scaleY(value) + LABEL_OFFSET, "end"),
    ]),
    hasExpected && createHorizontalLine("expected", expected),
    createLinesByState(points, scaleX, scaleY),
    createAxisLabel(formatTime(startTime), left, CHART_HEIGHT - LABEL_OFFSET, "start"),
    createAxisLabel(formatTime(endTime), CHART_WIDTH, CHART_HEIGHT - LABEL_OFFSET, "end"),
  );
  return createElement("figure", {}, caption, chart);
}

// The band is the tolerance around the baseline, and the dot is the RSSI. A `shiftDb` of null has no dot.
function createRssiGauge(shiftDb, marginDb, rangeDb) {
  const scaleX = (decibels) => (GAUGE_WIDTH / 2) * (1 + decibels / rangeDb);
  const bandWidth = scaleX(marginDb) - scaleX(-marginDb);
  return createSvgElement(
    "svg",
    { class: "gauge", viewBox: `0 0 ${GAUGE_WIDTH} 16`, "aria-hidden": "true" },
    createSvgElement("path", { d: `M0 8H${GAUGE_WIDTH}` }),
    createSvgElement("rect", { x: scaleX(-marginDb), width: bandWidth, y: 3, height: 10, rx: 5 }),
    shiftDb !== null && createSvgElement("circle", { cx: scaleX(shiftDb), cy: 8, r: 4 }),
  );
}

// Returns the shift, or null without a measurement, and its text. The API repeats the last RSSI of a witness that no
// longer receives the node, and after a restart it repeats the baseline until the witness reports.
function describeShift({ level: rssiDbm, usual: baselineDbm, findings }) {
  if (findings.includes("idle")) return [null, "not received"];
  if (rssiDbm === baselineDbm) return [null, "none reported"];
  const shiftDb = rssiDbm - baselineDbm;
  return [shiftDb, `${shiftDb < 0 ? "−" : "+"}${Math.abs(shiftDb).toFixed(1)} dB`];
}

function createWitnessRow(witness, rangeDb, isEnrolled) {
  const { name, usual: baselineDbm, margin: marginDb, accuses, findings } = witness;
  const [shiftDb, shiftText] = describeShift(witness);
  const cells = [
    isEnrolled ? createDeviceLink(name) : name,
    createRssiGauge(shiftDb, marginDb, rangeDb),
    shiftDb === null ? createMutedText("span", shiftText) : shiftText,
    `${baselineDbm.toFixed(0).replace("-", "−")} dBm`,
    accuses && createElement("b", { class: "badge" }, "accuses"),
  ];
  return createElement(
    "tr",
    { class: accuses ? "suspect" : "trusted", title: findings.length > 0 && `It reports: ${findings.join(", ")}` },
    cells.map((cell) => createElement("td", {}, cell)),
  );
}

// One row for each witness, accusers first. A third-party device's witnesses are receivers, which have no page.
export function createRssiTable(witnesses, deviceKind) {
  const shiftsDb = witnesses.map((witness) => Math.abs(witness.level - witness.usual));
  const rangeDb = Math.max(MIN_GAUGE_RANGE_DB, Math.max(...shiftsDb) + GAUGE_PADDING_DB);
  const headings = ["Witness", "RSSI", "Change", "Baseline", ""].map((text) => createElement("th", {}, text));
  const rows = witnesses
    .toSorted((a, b) => b.accuses - a.accuses || a.name.localeCompare(b.name))
    .map((witness) => createWitnessRow(witness, rangeDb, deviceKind !== "stock"));
  return createElement("table", { class: "rssi-table" }, createElement("tr", {}, headings), rows);
}
