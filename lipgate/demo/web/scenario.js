// The scenario's steps, and the description of the running step or of the one that the visitor selected.

import { postJson } from "/dashboard/api.js";
import { createElement, getElement, renderIfChanged, setAttributes, setText, showError } from "/dashboard/dom.js";
import { formatReason } from "/dashboard/format.js";

const STEP_RESULT_CLASSES = ["played", "refused", "refused", "cut", "cut", "refused"];
const STATUS_SYMBOLS = { done: "✓", stopped: "–", failed: "!" };
const INTRODUCTION =
  "An elevator panel, 20 sensors and a gateway are running on your machine. The scenario is about to start.";

let selectedIndex = null;
let defaultIndex = null;

getElement("restart").onclick = () => postJson("/demo/scenario", { restart: true }).catch(showError);

function createStepItem({ title }, index) {
  const selectStep = () => {
    selectedIndex = index;
  };
  return createElement("li", {}, createElement("button", { onclick: selectStep }, createElement("i"), title));
}

function renderStepList(steps, displayedIndex) {
  const list = getElement("steps");
  renderIfChanged(list, steps.length, () => steps.map(createStepItem));
  steps.forEach(({ status }, index) => {
    const item = list.children[index];
    setAttributes(item, {
      class: `${status} ${STEP_RESULT_CLASSES[index]}`,
      "aria-current": index === displayedIndex && "step",
    });
    item.firstChild.disabled = status === "waiting";
    setText(item.querySelector("i"), STATUS_SYMBOLS[status] ?? String(index + 1));
  });
}

function renderStepDescription(step, resultClass) {
  renderIfChanged(getElement("step-description"), step, ({ description, evidence, status }) => [
    createElement("p", {}, description),
    evidence &&
      createElement(
        "p",
        { class: `evidence ${resultClass}` },
        status === "failed" ? "This step failed: " : "The gateway says: ",
        createElement("b", {}, formatReason(evidence)),
      ),
  ]);
}

export function renderScenario({ steps, scenarioState, epilogue, isPaused }) {
  const latestIndex = epilogue ? -1 : steps.findLastIndex((step) => step.status !== "waiting");
  if (latestIndex !== defaultIndex) {
    selectedIndex = null;
    defaultIndex = latestIndex;
  }
  const displayedIndex = selectedIndex ?? defaultIndex;
  renderStepList(steps, displayedIndex);
  const step = steps[displayedIndex] ?? { description: epilogue || INTRODUCTION };
  renderStepDescription(step, STEP_RESULT_CLASSES[displayedIndex]);
  const pauseButton = getElement("pause");
  setText(pauseButton, isPaused ? "Resume" : "Pause");
  pauseButton.classList.toggle("primary", isPaused);
  pauseButton.onclick = () => postJson("/demo/pause", { paused: !isPaused }).catch(showError);
  getElement("restart").hidden = scenarioState !== "finished";
}
