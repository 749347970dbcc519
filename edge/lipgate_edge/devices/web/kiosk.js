import { Face } from "./face/face.js";

const canvas = document.querySelector("canvas");
const button = document.querySelector("button");
const face = (window.face = new Face(canvas));

face.addEventListener("change", () => {
  canvas.classList.toggle("disconnected", !face.connected);
  button.hidden = face.audible || !face.hasAudio;
});
addEventListener("click", () => face.unmute());
