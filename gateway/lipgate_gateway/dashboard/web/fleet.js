// The fleet view: a count for each state, the map of one floor, and a device table sorted by severity.

import { getJson } from "./api.js";
import { createElement, createMutedText, getElement, renderIfChanged, setAttributes, setText } from "./dom.js";
import { formatLocation, formatNumber, formatReason } from "./format.js";
import { FleetMap } from "./map.js";
import { createDeviceLink, getRoute, selectDevice } from "./route.js";
import { createBadge, createIcon, isDistrusted, TRUST_STATES } from "./states.js";

const PAGE_SIZE = 50;
const MAX_READINGS_PER_ROW = 4;
const FILTERS = ["all", ...TRUST_STATES, "offline"];
const ALWAYS_VISIBLE_FILTERS = ["all", "quarantined", "suspect", "trusted", "offline"];
const SORT_RANKS = { quarantined: 0, suspect: 1, offline: 2, other: 3 };

const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
const fleetMap = new FleetMap(getElement("map"), { onSelect: selectDevice, zoomable: true });
const searchInput = getElement("search");
const floorSelect = getElement("floor");
const viewState = { filter: "all", pageIndex: 0, floor: null };
let devices = [];
let accusations = [];

// A voice service connects only while it has something to say.
const isUnexpectedlyOffline = (device) => !device.online && device.kind !== "voice";

function matchesFilter(device, filter) {
  if (filter === "all") return true;
  return filter === "offline" ? isUnexpectedlyOffline(device) : device.state === filter;
}

function matchesSearch(device, searchText) {
  return [device.name, device.label, device.room].some((text) => text.toLowerCase().includes(searchText));
}

function getSortRank(device) {
  if (isDistrusted(device.state)) return SORT_RANKS[device.state];
  return isUnexpectedlyOffline(device) ? SORT_RANKS.offline : SORT_RANKS.other;
}

function updateViewState(changes) {
  Object.assign(viewState, changes);
  renderFleet();
}

function createFilterTile(filter) {
  const onclick = () =>
    updateViewState({ filter: viewState.filter === filter ? "all" : filter, pageIndex: 0, floor: null });
  const label = createElement("span", {}, TRUST_STATES.includes(filter) && createIcon(filter), filter);
  return createElement("button", { class: `tile ${filter}`, value: filter, onclick }, createElement("b"), label);
}

function renderFilterTiles() {
  for (const tile of getElement("tiles").children) {
    const deviceCount = devices.filter((device) => matchesFilter(device, tile.value)).length;
    const isActive = tile.value === viewState.filter;
    tile.hidden = deviceCount === 0 && !isActive && !ALWAYS_VISIBLE_FILTERS.includes(tile.value);
    setAttributes(tile, { "aria-pressed": isActive, "data-has-devices": deviceCount > 0 });
    setText(tile.firstChild, formatNumber(deviceCount));
  }
}

function createFloorOption({ floor, distrustedCount }) {
  const suffix = distrustedCount > 0 && ` (${distrustedCount} distrusted)`;
  return createElement("option", { value: floor }, floor ? `Floor ${floor}` : "No floor", suffix);
}

function renderFloorSelect(matches) {
  const floors = [...new Set(devices.map((device) => device.floor))].sort(compareNames);
  if (!floors.includes(viewState.floor)) {
    const selectedName = getRoute().device;
    const bestMatch =
      matches.find((device) => device.name === selectedName) ?? matches.find((device) => device.place) ?? matches[0];
    viewState.floor = bestMatch?.floor ?? floors[0];
  }
  const options = floors.map((floor) => ({
    floor,
    distrustedCount: devices.filter((device) => device.floor === floor && isDistrusted(device.state)).length,
  }));
  renderIfChanged(floorSelect, options, () => options.map(createFloorOption));
  if (floorSelect.value !== viewState.floor) floorSelect.value = viewState.floor;
  floorSelect.hidden = floors.length <= 1;
}

function renderMap(matches) {
  const matchSet = new Set(matches);
  const nodes = devices
    .filter((device) => device.floor === viewState.floor)
    .map((device) => ({ ...device, dimmed: !matchSet.has(device) }))
    .sort((a, b) => compareNames(a.name, b.name));
  fleetMap.update({ nodes, accusations, selected: getRoute().device });
}

function createDeviceRow(device, isSelected) {
  const { name, label, kind, state, online } = device;
  const note = [label !== name && label, kind !== "node" && kind].filter(Boolean).join(", ");
  const readings = Object.entries(device.readings)
    .slice(0, MAX_READINGS_PER_ROW)
    .map(([quantity, value]) => `${quantity} ${formatNumber(value)}`);
  return createElement(
    "tr",
    { class: isSelected && "selected", onclick: () => selectDevice(name) },
    createElement("td", {}, createDeviceLink(name), " ", createMutedText("small", note)),
    createElement("td", {}, createBadge(state), !online && createMutedText("small", " offline")),
    createElement("td", { class: "desktop-only" }, formatLocation(device)),
    createElement("td", { class: "desktop-only" }, formatReason(device.reasons.join("; ")) || readings.join(" · ")),
  );
}

function renderTable(matches) {
  const lastPageIndex = Math.ceil(matches.length / PAGE_SIZE) - 1;
  viewState.pageIndex = Math.max(Math.min(viewState.pageIndex, lastPageIndex), 0);
  const offset = viewState.pageIndex * PAGE_SIZE;
  const pageDevices = matches.slice(offset, offset + PAGE_SIZE);
  const selectedName = getRoute().device;
  renderIfChanged(getElement("rows"), [pageDevices, selectedName], () =>
    pageDevices.map((device) => createDeviceRow(device, device.name === selectedName)),
  );

  const emptyText = devices.length ? "No device matches." : "No device is enrolled yet.";
  const rangeText = `${offset + 1} to ${offset + pageDevices.length} of ${formatNumber(matches.length)}`;
  setText(getElement("count"), matches.length ? rangeText : emptyText);
  getElement("previous").disabled = viewState.pageIndex === 0;
  getElement("next").disabled = viewState.pageIndex >= lastPageIndex;
}

function renderFleet() {
  const searchText = searchInput.value.trim().toLowerCase();
  const matches = devices.filter(
    (device) => matchesFilter(device, viewState.filter) && matchesSearch(device, searchText),
  );
  renderFilterTiles();
  renderFloorSelect(matches);
  renderMap(matches);
  renderTable(matches);
}

export async function loadFleet(signal) {
  const response = await getJson("/api/nodes", {}, signal);
  devices = response.nodes.sort((a, b) => getSortRank(a) - getSortRank(b) || compareNames(a.name, b.name));
  accusations = response.accusations;
  renderFleet();
}

getElement("tiles").append(...FILTERS.map(createFilterTile));
searchInput.oninput = () => updateViewState({ pageIndex: 0, floor: null });
floorSelect.onchange = () => updateViewState({ floor: floorSelect.value });
getElement("previous").onclick = () => updateViewState({ pageIndex: viewState.pageIndex - 1 });
getElement("next").onclick = () => updateViewState({ pageIndex: viewState.pageIndex + 1 });
addEventListener("hashchange", () => {
  const selectedName = getRoute().device;
  viewState.floor = devices.find((device) => device.name === selectedName)?.floor ?? viewState.floor;
});
