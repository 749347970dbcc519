// An audio worklet that posts the microphone's audio to the page as blocks of 16-bit PCM.

const RENDER_QUANTUM_SAMPLES = 128;
const BLOCK_SAMPLES = 8 * RENDER_QUANTUM_SAMPLES;
const INT16_MAX = 32767;

registerProcessor(
  "recorder",
  class extends AudioWorkletProcessor {
    #block = new Int16Array(BLOCK_SAMPLES);
    #sampleCount = 0;

    process([[samples = new Float32Array(RENDER_QUANTUM_SAMPLES)]]) {
      for (const sample of samples) this.#block[this.#sampleCount++] = Math.max(-1, Math.min(sample, 1)) * INT16_MAX;
      if (this.#sampleCount >= BLOCK_SAMPLES) {
        this.port.postMessage(this.#block);
        this.#sampleCount = 0;
      }
      return true;
    }
  },
);
