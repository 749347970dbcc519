// The visitor's audio, from a file or a microphone. It passes through the gateway like any other stream.

import { postJson } from "/dashboard/api.js";
import { getElement, showError, showToast } from "/dashboard/dom.js";

const MAX_UPLOAD_BYTES = 32 << 20;
const MICROPHONE_ERROR_MESSAGES = {
  NotAllowedError: "The browser was not allowed to use the microphone.",
  NotFoundError: "No microphone was found.",
};

function reportOutcome({ result, reason, reason_code: reasonCode }) {
  if (result !== "played" && reasonCode !== "cancelled") showToast(`Your speech was ${result}: ${reason}.`, "error");
}

async function uploadFile(file, face, abortSignal) {
  if (file.size > MAX_UPLOAD_BYTES) {
    throw new Error(`the file is over ${MAX_UPLOAD_BYTES >> 20} MB; use a shorter recording`);
  }
  face.unmute();
  reportOutcome(await postJson("/demo/audio", file, abortSignal));
}

// Streams the microphone until `abortSignal` is aborted or the server ends the stream.
async function streamMicrophone(abortSignal) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow a microphone only on localhost or over HTTPS.");
  const mediaStream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(MICROPHONE_ERROR_MESSAGES[error.name] ?? `The microphone failed: ${error.message}`);
  });
  const audioContext = new AudioContext();
  try {
    await audioContext.audioWorklet.addModule("/demo/recorder.js");
    const recorder = new AudioWorkletNode(audioContext, "recorder", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
    });
    const origin = location.origin.replace("http", "ws");
    const socket = new WebSocket(`${origin}/demo/microphone?rate=${audioContext.sampleRate}`);
    recorder.port.onmessage = ({ data }) => {
      if (socket.readyState === WebSocket.OPEN) socket.send(abortSignal.aborted ? "end" : data);
    };
    audioContext.createMediaStreamSource(mediaStream).connect(recorder);
    showToast("Talk, and watch the lips. The page is muted meanwhile, to prevent an echo.");
    const outcome = await new Promise((resolve, reject) => {
      socket.onmessage = ({ data }) => resolve(JSON.parse(data));
      socket.onclose = () => reject(new Error("The demo did not accept the microphone's audio."));
    });
    reportOutcome(outcome);
  } finally {
    for (const track of mediaStream.getTracks()) track.stop();
    audioContext.close();
  }
}

function setUpFileInput(face) {
  const button = getElement("choose-file");
  const idleLabel = button.textContent;
  let abortController = null;

  async function playFile(file) {
    if (!file) return;
    abortController?.abort();
    const controller = new AbortController();
    abortController = controller;
    Object.assign(button, { textContent: "Stop the audio", className: "danger" });
    await uploadFile(file, face, controller.signal).catch((error) => {
      if (!controller.signal.aborted) showToast(`${file.name}: ${error.message}`, "error");
    });
    if (abortController !== controller) return; // Another file has replaced it.
    Object.assign(button, { textContent: idleLabel, className: "" });
    abortController = null;
  }

  button.onclick = () => (abortController ? abortController.abort() : getElement("file").click());
  getElement("file").onchange = ({ target }) => {
    playFile(target.files[0]);
    target.value = ""; // so that choosing the same file again fires another change event
  };
  for (const eventType of ["dragover", "dragleave", "drop"]) {
    addEventListener(eventType, (event) => {
      event.preventDefault();
      getElement("drop-target").hidden = eventType !== "dragover";
      if (eventType === "drop") playFile(event.dataTransfer.files[0]);
    });
  }
}

function setUpMicrophoneButton(face) {
  const button = getElement("microphone");
  const idleLabel = button.textContent;
  let abortController = null;
  button.onclick = async () => {
    if (abortController) {
      abortController.abort();
      return;
    }
    const wasAudible = face.audible;
    abortController = new AbortController();
    Object.assign(button, { textContent: "Stop talking", className: "danger" });
    face.mute();
    await streamMicrophone(abortController.signal).catch(showError);
    if (wasAudible) face.unmute();
    Object.assign(button, { textContent: idleLabel, className: "" });
    abortController = null;
  };
}

export function setUpAudioInput(face) {
  setUpFileInput(face);
  setUpMicrophoneButton(face);
}
