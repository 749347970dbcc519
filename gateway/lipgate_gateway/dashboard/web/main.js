// The dashboard's entry point: it switches between views and polls for the visible one.

import { openEnrolDialog } from "./actions.js";
import { getJson, startPolling } from "./api.js";
import { loadAppliances } from "./appliances.js";
import { loadLog } from "./audit-log.js";
import { loadDevicePanel } from "./device-panel.js";
import { createElement, getElement, renderIfChanged, setAttributes, setText } from "./dom.js";
import { loadFleet } from "./fleet.js";
import { formatDuration, formatNumber } from "./format.js";
import { loadMissedAlarms } from "./missed-alarms.js";
import { getRoute } from "./route.js";

const POLL_INTERVAL_MS = 1500;
const VIEWS = new Map([
  ["fleet", { sectionId: "fleet", load: loadFleet }],
  ["appliances", { sectionId: "appliances", load: loadAppliances }],
  ["audio", { sectionId: "log", load: loadLog }],
  ["audit", { sectionId: "log", load: loadLog }],
]);

const banner = getElement("error-banner");
let gatewayErrors = [];
let session = null;

async function loadSession(signal) {
  session ??= await getJson("/dashboard/session", {}, signal);
  document.body.classList.toggle("operator", session.role === "operator");
  getElement("read-only").hidden = session.role === "operator";
}

async function loadStatus(signal) {
  const status = await getJson("/api/status", {}, signal);
  gatewayErrors = status.problems;
  const summaryItems = [
    `Site ${status.prefix}`,
    `up ${formatDuration(status.uptime)}`,
    `${formatNumber(status.counts.readings)} readings`,
    `${formatNumber(status.counts.refused_packets)} packets refused`,
  ];
  setText(getElement("summary"), summaryItems.join(" · "));
}

function loadPage(signal) {
  const viewName = getRoute().view;
  const view = VIEWS.get(viewName) ?? VIEWS.get("fleet");
  for (const { sectionId } of VIEWS.values()) getElement(sectionId).hidden = sectionId !== view.sectionId;
  for (const link of document.querySelectorAll("nav a")) {
    setAttributes(link, { "aria-current": link.hash === `#view=${viewName}` ? "page" : "false" });
  }
  const loaders = [loadSession, loadStatus, loadMissedAlarms, view.load, loadDevicePanel];
  return Promise.all(loaders.map((load) => load(signal)));
}

function updateErrorBanner(pollError) {
  const pollMessages = pollError ? [`${pollError.message} What you see may be out of date.`] : [];
  const countMessages = gatewayErrors.length > 1 ? [`${gatewayErrors.length} problems:`] : []; // it may scroll
  const messages = [...pollMessages, ...countMessages, ...gatewayErrors];
  banner.hidden = messages.length === 0;
  renderIfChanged(banner, messages, () => messages.map((message) => createElement("p", {}, message)));
}

// The device panel starts below the banner.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--banner-height", `${banner.offsetHeight}px`);
}).observe(banner);

const pollNow = startPolling(loadPage, POLL_INTERVAL_MS, updateErrorBanner);
addEventListener("hashchange", pollNow);
addEventListener("refresh", pollNow);
getElement("enrol").onclick = openEnrolDialog;
