// The appliances view: the latest health report of each appliance, unhealthy ones first.

import { getJson } from "./api.js";
import { createElement, createMutedText, getElement, renderIfChanged } from "./dom.js";
import { formatDuration, formatLocation, formatNumber, formatTime } from "./format.js";
import { createDeviceLink } from "./route.js";

const COMPONENTS = ["speaker", "screen", "microphone", "camera", "broker"];

const findFaultyComponents = ({ health }) => COMPONENTS.filter((name) => (health?.[name] ?? "ok") !== "ok");
const isHealthy = (appliance) => appliance.online && findFaultyComponents(appliance).length === 0;

function formatHealthValue(name, value) {
  if (typeof value === "number") return name === "uptime" ? formatDuration(value) : formatNumber(value);
  if (typeof value === "boolean") return value ? "yes" : "no";
  return value ?? "none";
}

export function createHealthReport(appliance) {
  if (!appliance.health) return createMutedText("p", "It has not reported since the gateway started.");
  const faultyComponents = findFaultyComponents(appliance);
  const items = Object.entries(appliance.health).map(([name, value]) =>
    createElement(
      "div",
      { class: faultyComponents.includes(name) && "fault" },
      createElement("dt", {}, name.replaceAll("_", " ")),
      createElement("dd", {}, formatHealthValue(name, value)),
    ),
  );
  return [
    createElement("dl", { class: "health-report" }, items),
    createMutedText("small", `Reported ${formatTime(appliance.health_at)}`),
  ];
}

function createHealthBadge(appliance) {
  if (isHealthy(appliance)) return createElement("span", { class: "badge severity-ok" }, "healthy");
  return createElement("span", { class: "badge severity-error" }, appliance.online ? "needs attention" : "offline");
}

function createApplianceCard(appliance) {
  return createElement(
    "article",
    { class: "card" },
    createElement("h2", {}, createDeviceLink(appliance.name), createHealthBadge(appliance)),
    createMutedText("p", formatLocation(appliance)),
    createHealthReport(appliance),
  );
}

export async function loadAppliances(signal) {
  const { nodes: appliances } = await getJson("/api/nodes", { kind: "appliance" }, signal);
  appliances.sort((a, b) => isHealthy(a) - isHealthy(b));
  renderIfChanged(getElement("appliances"), appliances, () =>
    appliances.length ? appliances.map(createApplianceCard) : createMutedText("p", "No appliance is enrolled yet."),
  );
}
