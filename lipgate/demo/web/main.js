// The demo page's entry point: polls the demo's state and renders each section.

import { getJson, postJson, startPolling } from "/dashboard/api.js";
import { getElement } from "/dashboard/dom.js";
import { Face } from "/face/face.js";
import { setUpAudioInput } from "./audio-input.js";
import { renderFleet } from "./fleet.js";
import { renderScenario } from "./scenario.js";
import { renderPipeline, renderStreamLog } from "./streams.js";

const AUTOSTART_DELAY_MS = 5000; // gives the visitor time to unmute before the scenario starts
const POLL_INTERVAL_MS = 150;

const face = new Face(getElement("face"));
window.face = face; // for browser tests
const muteButton = getElement("mute-toggle");
let hasToggledMute = false;
let autostartTimer = null;

// Errors are ignored because polling reports a lost connection.
const startScenario = () => postJson("/demo/scenario", { restart: false }).catch(() => {});

function handleAudioChange() {
  muteButton.textContent = face.audible ? "Mute" : "Turn the sound on";
  muteButton.className = face.audible || hasToggledMute ? "secondary" : "primary";
  if (face.audible) startScenario();
}

async function refreshPage(signal) {
  const demoState = await getJson("/demo/state", {}, signal);
  if (demoState.scenarioState === "waiting" && !document.hidden) {
    autostartTimer ??= setTimeout(startScenario, AUTOSTART_DELAY_MS);
  }
  renderFleet(demoState);
  renderPipeline(demoState);
  renderScenario(demoState);
  renderStreamLog(demoState);
}

face.addEventListener("change", handleAudioChange);
muteButton.onclick = () => {
  hasToggledMute = true;
  if (face.audible) face.mute();
  else face.unmute();
};
setUpAudioInput(face);
handleAudioChange();
startPolling(refreshPage, POLL_INTERVAL_MS, (error) => {
  getElement("error-banner").hidden = !error;
});
