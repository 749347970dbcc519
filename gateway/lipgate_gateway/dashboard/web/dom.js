// DOM helpers. Text is inserted only as text nodes, so a device name or a caption can never become markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TOAST_DURATION_MS = { success: 6000, error: 10000 };
const FOCUSABLE_SELECTOR = "a[href], button:enabled, summary";

const renderKeys = new WeakMap();
const listenerNames = new WeakMap();

export const getElement = (id) => document.getElementById(id);

// An attribute named `on...` is an event listener. Attributes and children that are false or null are omitted.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element[name] = value;
      listenerNames.set(element, [...(listenerNames.get(element) ?? []), name]);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export const createMutedText = (tag, ...children) => createElement(tag, { class: "muted" }, children);

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Makes `node` equal to `template`, except for whether the user has opened it.
function patchNode(node, template) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== template.data) node.data = template.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !template.hasAttribute(name)) node.removeAttribute(name);
  }
  setAttributes(node, Object.fromEntries([...template.attributes].map(({ name, value }) => [name, value])));
  for (const name of listenerNames.get(node) ?? []) node[name] = null;
  for (const name of listenerNames.get(template) ?? []) node[name] = template[name];
  listenerNames.set(node, listenerNames.get(template));
  patchChildren(node, [...template.childNodes]);
}

// A child is reused if its template has the same tag and `data-key`.
function patchChildren(parent, templates) {
  while (parent.childNodes.length > templates.length) parent.lastChild.remove();
  templates.forEach((template, index) => {
    const node = parent.childNodes[index];
    const isReusable = node?.nodeName === template.nodeName && node.dataset?.key === template.dataset?.key;
    if (!node) parent.append(template);
    else if (isReusable) patchNode(node, template);
    else node.replaceWith(template);
  });
}

const describeControl = (element) => `${element.nodeName} ${element.getAttribute("href") ?? element.textContent}`;

// Updates the children in place to match `render(data)`, if `data` has changed. The keyboard focus stays on its
// control even if that has moved, and stays nearby if that is gone.
export function renderIfChanged(element, data, render) {
  const key = JSON.stringify(data);
  if (renderKeys.get(element) === key) return;
  renderKeys.set(element, key);
  const focused = document.activeElement;
  const focusedDescription = element.contains(focused) && describeControl(focused);
  patchChildren(element, [render(data)].flat(Infinity).filter(Boolean));
  if (!focusedDescription || (focused.isConnected && describeControl(focused) === focusedDescription)) return;
  const controls = [...element.querySelectorAll(FOCUSABLE_SELECTOR)];
  const sameControl = controls.find((control) => describeControl(control) === focusedDescription);
  const nearbyControl = focused.isConnected ? focused : (controls[0] ?? element.closest("[tabindex]"));
  (sameControl ?? nearbyControl)?.focus({ preventScroll: true });
}

// `kind` is "success" or "error".
export function showToast(text, kind = "success") {
  const toast = createElement("p", { class: `toast ${kind}`, onclick: () => toast.remove() }, text);
  getElement("toasts").replaceChildren(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS[kind]);
}

export const showError = (error) => showToast(error.message, "error");
