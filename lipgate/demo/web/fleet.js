// The fleet map. A click compromises a node, or restores it.

import { postJson } from "/dashboard/api.js";
import { createElement, getElement, renderIfChanged, showError, showToast } from "/dashboard/dom.js";
import { formatReason } from "/dashboard/format.js";
import { FleetMap } from "/dashboard/map.js";
import { createBadge, isDistrusted, TRUST_STATES } from "/dashboard/states.js";

let compromisedNames = [];
let lastClickedName = null;

async function toggleCompromise(name) {
  lastClickedName = name;
  if (compromisedNames.includes(name)) {
    await postJson("/demo/restore", { name });
    showToast(`${name} is restored. The gateway learns its baseline again.`);
    return;
  }
  await postJson("/demo/compromise", { name, attack: getElement("attack").value });
  showToast(`You have ${name} and its key, and nobody told the gateway. Click it again to restore it.`);
}

const map = new FleetMap(getElement("map"), {
  onSelect: (name) => toggleCompromise(name).catch(showError),
  stretch: true,
});

// A report from a single witness is usually radio noise, so it is not drawn.
function filterCorroborated(accusations) {
  return accusations.filter(([witness, accused]) =>
    accusations.some(([otherWitness, otherAccused]) => otherAccused === accused && otherWitness !== witness),
  );
}

function renderLegend(nodes, hasAccusations) {
  const countNodes = (trustState) => nodes.filter((node) => node.state === trustState).length;
  const stateCounts = TRUST_STATES.toReversed().map((trustState) => [trustState, countNodes(trustState)]);
  renderIfChanged(getElement("legend"), [stateCounts, hasAccusations], () => [
    stateCounts.map(([trustState, count]) => count > 0 && createBadge(trustState, `${count} ${trustState}`)),
    hasAccusations && createElement("span", { class: "badge suspect" }, "⇢ reports"),
  ]);
}

function createVerdictItem({ name, state, reasons }) {
  const explanation = isDistrusted(state) ? formatReason(reasons.join("; ")) : "the gateway has no evidence yet";
  return createElement("li", {}, createBadge(state, `${name} is ${state}:`), " ", explanation);
}

// Lists each compromised or distrusted node, except the one that the scenario's own card describes.
function renderVerdicts({ nodes, target }) {
  const verdicts = nodes
    .filter(({ name, state }) => name !== target && (compromisedNames.includes(name) || isDistrusted(state)))
    .map(({ name, state, reasons }) => ({ name, state, reasons }))
    .sort((a, b) => (b.name === lastClickedName) - (a.name === lastClickedName));
  getElement("verdicts").hidden = verdicts.length === 0;
  renderIfChanged(getElement("verdicts"), verdicts, () => verdicts.map(createVerdictItem));
}

export function renderFleet(demoState) {
  compromisedNames = demoState.compromised;
  const nodes = demoState.nodes.map((node) => ({
    ...node,
    tag: compromisedNames.includes(node.name) ? "compromised" : null,
    speaking: node.name === demoState.activeSender,
  }));
  const accusations = filterCorroborated(demoState.accusations);
  map.update({ links: demoState.links, accusations, nodes });
  renderLegend(nodes, accusations.length > 0);
  renderVerdicts(demoState);
}
