// Shows an appliance's frames on a canvas, synchronised with its audio.
//
//   const face = new Face(canvas);
//   button.onclick = () => face.unmute();  // browsers allow audio only after a click
//
// It fires "change" when `connected`, `hasAudio` or `audible` changes.
// `frameCount` counts the frames drawn, and `playedSeconds` the audio played.

const HEADER_BYTES = 16;
const IMAGE_MESSAGE = 0;
const TARGET_BUFFER_S = 0.08;
const MAX_BUFFER_S = 0.4;
const MAX_QUEUED_IMAGES = 30;
const AUDIO_TIMEOUT_MS = 500;
const RECONNECT_DELAY_MS = 1000;
const REFRESH_PERIOD_S = 1 / 60;

export class Face extends EventTarget {
  connected = false;
  hasAudio = false; // whether this page is the appliance's speaker
  frameCount = 0;
  playedSeconds = 0;
  #canvas;
  #audioContext = new AudioContext();
  #muted = false;
  #clockOffset = null; // the audio clock minus the appliance's, while audio is playing
  #lastAudioTime = -Infinity;
  #images = [];
  #decoding = false;

  constructor(canvas) {
    super();
    this.#canvas = canvas;
    this.#audioContext.onstatechange = () => this.#notifyChange();
    this.#connectSocket();
    this.#drawDueFrame();
  }

  get audible() {
    return this.#audioContext.state === "running" && !this.#muted;
  }

  unmute() {
    this.#muted = false;
    this.#notifyChange();
    return this.#audioContext.resume();
  }

  mute() {
    this.#muted = true;
    this.#notifyChange();
  }

  #notifyChange() {
    this.#clockOffset = null;
    this.dispatchEvent(new Event("change"));
  }

  #connectSocket() {
    const url = new URL("stream", import.meta.url);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.connected = true;
      this.#notifyChange();
    };
    socket.onclose = () => {
      this.connected = false;
      this.#images = [];
      this.#notifyChange();
      setTimeout(() => this.#connectSocket(), RECONNECT_DELAY_MS);
    };
    socket.onmessage = ({ data }) => {
      const header = new DataView(data);
      const timestamp = header.getFloat64(8, true);
      if (header.getUint32(0, true) === IMAGE_MESSAGE) {
        this.#images = [...this.#images.slice(-MAX_QUEUED_IMAGES), { timestamp, jpeg: new Uint8Array(data, HEADER_BYTES) }];
      } else if (!this.hasAudio) {
        this.hasAudio = true;
        this.#notifyChange();
      } else if (this.audible) {
        this.#playBlock(new Int16Array(data, HEADER_BYTES), header.getUint32(4, true), timestamp);
      }
    };
  }

  #playBlock(samples, sampleRate, timestamp) {
    const audio = this.#audioContext;
    const buffered = timestamp + this.#clockOffset - audio.currentTime;
    // The limits are tighter in silence, where correcting clock drift is inaudible.
    const minBuffered = samples.length ? 0 : TARGET_BUFFER_S / 2;
    const maxBuffered = samples.length ? MAX_BUFFER_S : TARGET_BUFFER_S * 2;
    if (this.#clockOffset === null || buffered < minBuffered || buffered > maxBuffered) {
      this.#clockOffset = audio.currentTime + TARGET_BUFFER_S - timestamp;
    }
    this.#lastAudioTime = performance.now();
    if (!samples.length) return;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(audio, { buffer });
    source.connect(audio.destination);
    source.start(Math.round((timestamp + this.#clockOffset) * audio.sampleRate) / audio.sampleRate);
    this.playedSeconds += buffer.duration;
  }

  // The appliance's timestamp of the audio being output. Without audio, every frame is due at once.
  #getPlaybackTime() {
    if (this.#clockOffset === null || performance.now() - this.#lastAudioTime > AUDIO_TIMEOUT_MS) return Infinity;
    const { contextTime, performanceTime } = this.#audioContext.getOutputTimestamp();
    return contextTime + (performance.now() - performanceTime) / 1000 - this.#clockOffset;
  }

  async #drawDueFrame() {
    requestAnimationFrame(() => this.#drawDueFrame());
    const playbackTime = this.#getPlaybackTime();
    const dueIndex = this.#images.findLastIndex(({ timestamp }) => timestamp <= playbackTime + REFRESH_PERIOD_S);
    if (dueIndex < 0 || this.#decoding) return;
    const { jpeg } = this.#images.splice(0, dueIndex + 1).pop();
    this.#decoding = true;
    try {
      const image = await createImageBitmap(new Blob([jpeg], { type: "image/jpeg" }));
      if (this.#canvas.width !== image.width) this.#canvas.width = image.width;
      if (this.#canvas.height !== image.height) this.#canvas.height = image.height;
      this.#canvas.getContext("2d").drawImage(image, 0, 0);
      image.close();
      this.frameCount += 1;
    } finally {
      this.#decoding = false;
    }
  }
}
