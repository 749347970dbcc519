// Markers and badges for the trust states. Each state has a glyph, so colour is never the only indicator.

import { createElement, createSvgElement } from "./dom.js";

const GLYPH_PATHS = {
  quarantined: "M-3.2-3.2l6.4 6.4M3.2-3.2l-6.4 6.4",
  suspect: "M0-4.2v4.6M0 4v.1",
  learning: "M-4 0h.1M0 0h.1M4 0h.1",
  unwitnessed: "M-3.6 0h7.2",
  unverified: "M-2.4-2.6a2.4 2.2 0 1 1 2.4 2.4v.6M0 4v.1",
  trusted: "M-4 .2l2.8 2.8l5.2-5.8",
};

export const TRUST_STATES = Object.keys(GLYPH_PATHS); // most severe first

export const isDistrusted = (state) => state === "quarantined" || state === "suspect";

export function createMarker(state, isSquare = false) {
  const shape = isSquare
    ? createSvgElement("rect", { x: -9, y: -9, width: 18, height: 18, rx: 4 })
    : createSvgElement("circle", { r: 9.5 });
  const glyph = createSvgElement("path", { d: GLYPH_PATHS[state] });
  return createSvgElement("g", { class: `marker ${state}` }, shape, glyph);
}

export function createIcon(state) {
  const attributes = { class: "icon", viewBox: "-10 -10 20 20", "aria-hidden": "true" };
  return createSvgElement("svg", attributes, createMarker(state));
}

export function createBadge(state, text = state) {
  return createElement("span", { class: `badge ${state}` }, createIcon(state), text);
}
