// The current view and device are kept in the URL fragment, so that links and the back button work.

import { createElement } from "./dom.js";

export function getRoute() {
  return { view: "fleet", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

function buildFragment(deviceName) {
  const { device, ...route } = getRoute();
  return `#${new URLSearchParams({ ...route, ...(deviceName && { device: deviceName }) })}`;
}

// A `name` of null closes the device panel.
export function selectDevice(name) {
  location.hash = buildFragment(name);
}

export function createDeviceLink(name, text = name) {
  return createElement("a", { href: buildFragment(name), class: "name" }, text);
}
