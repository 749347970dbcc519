// The side panel for one device: its trust state, the evidence for it, and the operator's actions.

import { createDeviceActions, createGrantList } from "./actions.js";
import { buildUrl, getJson, MAX_EXPORT_ROWS } from "./api.js";
import { createHealthReport } from "./appliances.js";
import { createReadingChart, createRssiTable } from "./charts.js";
import { createElement, createMutedText, getElement, renderIfChanged } from "./dom.js";
import { formatLocation, formatNumber, formatReason, formatTime } from "./format.js";
import { getRoute, selectDevice } from "./route.js";
import { createBadge } from "./states.js";

const MAX_CHARTS = 32;
const HTTP_BAD_REQUEST = 400;
const DETECTOR_DESCRIPTIONS = {
  readings: "Compares its readings with its peers'. Needs three peers.",
  power: "Compares its RSSI with its baseline. Needs three witnesses.",
  rate: "Compares its message rate with its baseline.",
  forwarding: "Checks that it forwards other nodes' packets. For relays only.",
  rules: "Looks for clones, replays and impostors.",
};
const SECTION_NAMES = [
  "title",
  "status",
  "actions",
  "evidence",
  "health",
  "grants",
  "detectors",
  "readings",
  "witnesses",
  "verdicts",
];
const EMPTY_SECTION = { data: null, render: () => null };

const panel = getElement("device");
const sectionElements = new Map(SECTION_NAMES.map((name) => [name, createElement("section", { class: name })]));
let openDeviceName = null;
let opener = null; // receives the focus when the panel closes

panel.append(...sectionElements.values());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog")) selectDevice(null);
});

const addHeading = (heading, content) => [createElement("h3", {}, heading), content];

function createTitle(name) {
  const closeButton = createElement("button", { "aria-label": "Close", onclick: () => selectDevice(null) }, "✕");
  return [createElement("h2", {}, name), closeButton];
}

function createStatus({ device, offlineSince }) {
  const offlineText = offlineSince ? `offline since ${formatTime(offlineSince)}` : "offline";
  const attributes = [
    device.label,
    device.kind,
    device.online ? "online" : offlineText,
    formatLocation(device),
    device.groups.length > 0 && `in ${device.groups.join(", ")}`,
  ].filter(Boolean);
  const summary = createElement(
    "p",
    {},
    createBadge(device.state),
    createMutedText("span", ` · ${attributes.join(" · ")}`),
  );
  if (device.reasons.length > 0) {
    const items = device.reasons.map((reason) => createElement("li", {}, formatReason(reason)));
    return [summary, createElement("ul", { class: `reasons ${device.state}` }, items)];
  }
  return [summary, device.doubt && createMutedText("p", `It may not speak: ${device.doubt}.`)];
}

function createDetectorList(activeDetectors) {
  const names = new Set([...Object.keys(DETECTOR_DESCRIPTIONS), ...activeDetectors]);
  const items = [...names].map((name) => {
    const isActive = activeDetectors.includes(name);
    const attributes = { class: isActive && "active", title: DETECTOR_DESCRIPTIONS[name] };
    return createElement("li", attributes, isActive ? `✓ ${name}` : `no ${name}`);
  });
  return createElement("ul", { class: "chips" }, items);
}

function createReadings(deviceName, readings, baselines) {
  const exportUrl = buildUrl("/api/readings.csv", { name: deviceName, limit: MAX_EXPORT_ROWS });
  const exportLink = createElement("a", { href: exportUrl, download: true }, "Export CSV");
  const newestQuantities = new Set(readings.toReversed().flatMap(({ values }) => Object.keys(values)));
  const quantities = [...newestQuantities].slice(0, MAX_CHARTS).sort();
  const charts = quantities.map((quantity) => {
    const points = readings
      .filter(({ values }) => Object.hasOwn(values, quantity))
      .map(({ at, values, state }) => ({ time: at, value: values[quantity], state }));
    const expected = baselines.find((baseline) => baseline.quantity === quantity)?.expected;
    return createReadingChart(quantity, points, expected);
  });
  return addHeading(["Readings", exportLink], charts);
}

function createReadingEvidence({ quantity, value, expected, peers }) {
  const prediction = expected != null && `; ${peers.join(", ")} suggested ${formatNumber(expected)}`;
  return createElement("p", {}, `${quantity} was ${formatNumber(value)}`, prediction);
}

// The measurements behind the current verdict, as they were then. Returns null if there were none.
function createEvidence({ at: timestamp, detail: { witnesses = [], readings = [] } }, deviceKind) {
  const accusers = witnesses.filter((witness) => witness.accuses);
  const comparedReadings = readings.filter((reading) => reading.expected != null);
  if (!accusers.length && !comparedReadings.length) return null;
  return addHeading(
    ["Evidence", createMutedText("time", formatTime(timestamp))],
    accusers.length ? createRssiTable(accusers, deviceKind) : comparedReadings.map(createReadingEvidence),
  );
}

function createVerdict(record, deviceKind) {
  const { reasons = [], witnesses = [], readings = [] } = record.detail;
  return createElement(
    "details",
    { "data-key": record.id },
    createElement("summary", {}, createBadge(record.event), createMutedText("time", formatTime(record.at))),
    reasons.map((reason) => createElement("p", {}, formatReason(reason))),
    witnesses.length > 0 && createRssiTable(witnesses, deviceKind),
    readings.map(createReadingEvidence),
  );
}

// Returns {data, render} by section name, or false for a section that does not apply. A section is rendered again
// only when its `data` changes, so `data` omits the fields that change with every reading.
function describeSections({ node: device, comdet, verdicts, evidence }, readings) {
  const { name, kind, state, grants, room, floor, place, groups, unwitnessed } = device;
  const enrolment = { name, kind, state, grants, room, floor, place, groups, unwitnessed };
  return {
    status: {
      data: {
        device: { ...device, readings: null, last_reading: null },
        offlineSince: device.online ? null : comdet.last_seen,
      },
      render: createStatus,
    },
    actions: { data: enrolment, render: createDeviceActions },
    evidence: evidence && { data: evidence, render: () => createEvidence(evidence, kind) },
    health: kind === "appliance" && { data: device, render: () => addHeading("Health", createHealthReport(device)) },
    grants: ["node", "voice"].includes(kind) && {
      data: enrolment,
      render: () => addHeading("May speak on", createGrantList(enrolment)),
    },
    detectors: ["node", "stock"].includes(kind) && {
      data: comdet.detectors,
      render: () => addHeading("Detectors that cover it", createDetectorList(comdet.detectors)),
    },
    readings: readings.length > 0 && {
      data: [name, readings.at(-1), comdet.readings],
      render: () => createReadings(name, readings, comdet.readings),
    },
    witnesses: comdet.witnesses.length > 0 && {
      data: comdet.witnesses,
      render: () => addHeading("Signal now, against its baseline", createRssiTable(comdet.witnesses, kind)),
    },
    verdicts: verdicts.length > 0 && {
      data: verdicts,
      render: () =>
        addHeading(
          "Verdicts and their evidence",
          verdicts.map((record) => createVerdict(record, kind)),
        ),
    },
  };
}

const describeMessage = (text) => ({ status: { data: text, render: () => createElement("p", {}, text) } });

async function fetchSections(name, signal) {
  try {
    const responses = await Promise.all(["/api/node", "/api/readings"].map((path) => getJson(path, { name }, signal)));
    return describeSections(...responses);
  } catch (error) {
    if (error.status !== HTTP_BAD_REQUEST) throw error;
    return describeMessage(error.message); // unknown device
  }
}

function renderSections(name, sections) {
  const allSections = { title: { data: name, render: createTitle }, ...sections };
  for (const [sectionName, element] of sectionElements) {
    const { data, render } = allSections[sectionName] || EMPTY_SECTION;
    renderIfChanged(element, [data, location.hash], () => render(data)); // its links contain the current view
  }
}

// Does not wait for the gateway, so one device's data and buttons never appear under another's address.
function switchDevice(name) {
  const hadFocus = panel.contains(document.activeElement);
  if (!hadFocus) opener = document.activeElement;
  openDeviceName = name;
  panel.hidden = !name;
  if (name) {
    panel.focus({ preventScroll: true });
    renderSections(name, describeMessage("Loading…"));
    panel.scrollTo(0, 0);
  } else if (hadFocus) {
    const canFocusOpener = opener?.isConnected && opener !== document.body;
    (canFocusOpener ? opener : document.querySelector("main")).focus({ preventScroll: true });
  }
}

export async function loadDevicePanel(signal) {
  const name = getRoute().device || null;
  if (name !== openDeviceName) switchDevice(name);
  if (!name) return;
  const sections = await fetchSections(name, signal);
  if (!signal.aborted) renderSections(name, sections);
}
