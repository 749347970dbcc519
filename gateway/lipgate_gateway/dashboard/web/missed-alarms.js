// A notice about recent alarms that ended without being played. They are no longer among the gateway's problems.

import { getJson } from "./api.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { formatTime } from "./format.js";

const MAX_AGE_HOURS = 24;
const MAX_SCANNED_RECORDS = 200;

export async function loadMissedAlarms(signal) {
  const records = await getJson("/api/log", { kinds: "alarm", limit: MAX_SCANNED_RECORDS }, signal);
  const minTimestamp = Date.now() / 1000 - MAX_AGE_HOURS * 3600;
  const latest = records.find((record) => record.event === "missed" && record.at > minTimestamp);
  const notice = getElement("missed-alarms");
  notice.hidden = !latest;
  if (!latest) return;
  renderIfChanged(notice, latest, () => [
    createElement("span", {}, `${formatTime(latest.at)}: ${latest.summary}. `),
    createElement("a", { href: "#view=audit&kind=Alarms" }, "All alarms"),
  ]);
}
