// The pipeline from a sender through the gateway to the panel, and the log of recent streams.

import { createElement, getElement, renderIfChanged, setText } from "/dashboard/dom.js";

const RESULT_DISPLAY_S = 3; // how long a refusal or a cut stays in the pipeline after the scenario
const SENDER_LABELS = { controller: "Controller", visitor: "You" };
const RESULT_LABELS = { cut: "Cut", refused: "Refused" };
const REASON_LABELS = {
  forged: "forged",
  replayed: "replayed",
  unknown_session: "replayed or forged",
  suspect: "suspect",
  quarantined: "quarantined",
};

const getSenderLabel = (name) => SENDER_LABELS[name] ?? `Sensor ${name}`;

function describePipeline({ activeSender, streams: [latest], now, scenarioState }) {
  if (activeSender) {
    return { className: "played", sender: getSenderLabel(activeSender), gateway: "Verified", panel: "Speaking" };
  }
  const isDenial = latest && latest.event !== "played" && latest.detail.reason_code !== "cancelled";
  if (!isDenial || (scenarioState !== "running" && now - latest.at > RESULT_DISPLAY_S)) {
    return { className: "idle", sender: "Nobody", gateway: "Watching", panel: "Waiting" };
  }
  const resultLabel = RESULT_LABELS[latest.event];
  const reasonLabel = REASON_LABELS[latest.detail.reason_code];
  return {
    className: latest.event,
    sender: latest.detail.authentic ? getSenderLabel(latest.subject) : "Intruder",
    gateway: reasonLabel ? `${resultLabel}: ${reasonLabel}` : resultLabel,
    panel: "Silent",
  };
}

export function renderPipeline(demoState) {
  const { className, sender, gateway, panel } = describePipeline(demoState);
  getElement("pipeline").className = className;
  setText(getElement("sender-status"), sender);
  setText(getElement("gateway-status"), gateway);
  setText(getElement("panel-status"), panel);
}

function createStreamRow({ at: timestamp, subject, event, detail }) {
  return createElement(
    "li",
    { class: event },
    createElement("time", { class: "muted" }, new Date(timestamp * 1000).toLocaleTimeString()),
    createElement("b", {}, event),
    createElement("span", {}, detail.authentic ? getSenderLabel(subject) : `Posing as ${subject}`),
    createElement("span", { class: "muted" }, detail.reason || (detail.caption && `“${detail.caption}”`)),
  );
}

export function renderStreamLog({ streams }) {
  renderIfChanged(getElement("streams"), streams, () =>
    streams.length ? streams.map(createStreamRow) : createElement("li", { class: "muted" }, "Nothing yet."),
  );
}
