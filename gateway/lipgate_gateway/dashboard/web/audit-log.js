// The audio log and the audit trail: two paginated views of the same records, filtered by kind.

import { buildUrl, getJson, MAX_EXPORT_ROWS, requestRefresh } from "./api.js";
import { createElement, createMutedText, getElement, renderIfChanged } from "./dom.js";
import { formatReason, formatTime } from "./format.js";
import { createDeviceLink, getRoute } from "./route.js";

const PAGE_SIZE = 50;
const SPEECH_KINDS = ["speech", "forgery"];
const KIND_FILTERS_BY_VIEW = {
  audio: { "All speech": SPEECH_KINDS, "Authentic speech": ["speech"], "Forged or replayed": ["forgery"] },
  audit: {
    "All but speech": ["action", "verdict", "alarm", "intruder", "presence", "notice", "limit", "storage"],
    "Operators' actions": ["action"],
    Verdicts: ["verdict"],
    Alarms: ["alarm"],
    Intruders: ["intruder"],
    "Online and offline": ["presence"],
  },
};
const SEVERITY_BY_EVENT = new Map([
  ["played", "ok"],
  ["trusted", "ok"],
  ["online", "ok"],
  ["cut", "warning"],
  ["suspect", "warning"],
  ["offline", "warning"],
  ["refused", "error"],
  ["blocked", "error"],
  ["undelivered", "error"],
  ["missed", "error"],
  ["quarantined", "error"],
  ["intruder", "error"],
  ["full", "error"],
  ["blocked", "error"],
  ["undelivered", "error"],
  ["missed", "error"],
]);

const subjectInput = getElement("subject");
const kindSelect = getElement("kinds");
const recordList = getElement("records");
let pageCursors = []; // the `before` record ID of each page after the first, up to the current one
let oldestVisibleId = null;
let displayedFilter = null;

function setPageCursors(cursors) {
  pageCursors = [...new Set(cursors)]; // A second click before the page has loaded repeats a cursor.
  requestRefresh();
}

function createSpeechDescription({ subject, detail }) {
  if (!detail.authentic) {
    const summary = createElement("p", {}, "An intruder, posing as ", createDeviceLink(subject));
    return [summary, createMutedText("p", detail.reason)];
  }
  const caption = detail.caption && [": ", createElement("q", {}, detail.caption)];
  const attributes = [detail.reason, `${detail.seconds.toFixed(1)} s of audio`, `${detail.priority} priority`];
  return [
    createElement("p", {}, createDeviceLink(subject), " on ", createDeviceLink(detail.appliance), caption),
    createMutedText("p", attributes.filter(Boolean).join(" · ")),
  ];
}

function createRecordItem(record) {
  const { kind, event, subject } = record;
  const summary = kind === "verdict" ? formatReason(record.summary) : record.summary;
  const description = SPEECH_KINDS.includes(kind)
    ? createSpeechDescription(record)
    : createElement("p", {}, subject ? createDeviceLink(subject, summary) : summary);
  // An appliance chooses the event name of its notices, so that name must not select a colour.
  const severity = kind === "notice" ? "none" : (SEVERITY_BY_EVENT.get(event) ?? "none");
  return createElement(
    "li",
    { class: kind },
    createMutedText("time", formatTime(record.at)),
    createElement("b", { class: `badge severity-${severity}` }, event),
    createElement("div", {}, description),
  );
}

function describeEmptyLog({ device }) {
  if (device) return `No entry is for “${device}”. The name must be complete, with the same capitals.`;
  return kindSelect.selectedIndex > 0 ? "No entry is of this kind." : "Nothing yet.";
}

const renderMessage = (text) => renderIfChanged(recordList, text, () => createMutedText("li", text));

export async function loadLog(signal) {
  const { view, kind: linkedLabel } = getRoute();
  const kindFilters = KIND_FILTERS_BY_VIEW[view];
  renderIfChanged(kindSelect, [view, linkedLabel], (key) => {
    pageCursors = []; // The view has changed.
    return Object.keys(kindFilters).map((label) =>
      createElement("option", { "data-key": key, selected: label === linkedLabel }, label),
    );
  });
  const query = { kinds: kindFilters[kindSelect.value], device: subjectInput.value.trim() || null };
  if (JSON.stringify(query) !== displayedFilter) renderMessage("Loading…"); // never another filter's records
  displayedFilter = JSON.stringify(query);
  getElement("log-csv").href = buildUrl("/api/log.csv", { ...query, limit: MAX_EXPORT_ROWS });
  // One extra record shows whether an older page exists.
  const records = await getJson("/api/log", { ...query, limit: PAGE_SIZE + 1, before: pageCursors.at(-1) }, signal);
  const pageRecords = records.slice(0, PAGE_SIZE);
  oldestVisibleId = pageRecords.at(-1)?.id;
  if (pageRecords.length) renderIfChanged(recordList, pageRecords, () => pageRecords.map(createRecordItem));
  else renderMessage(describeEmptyLog(query));
  getElement("older").disabled = records.length <= PAGE_SIZE;
  getElement("newer").disabled = pageCursors.length === 0;
}

subjectInput.oninput = () => setPageCursors([]);
kindSelect.onchange = () => setPageCursors([]);
getElement("older").onclick = () => setPageCursors([...pageCursors, oldestVisibleId]);
getElement("newer").onclick = () => setPageCursors(pageCursors.slice(0, -1));
