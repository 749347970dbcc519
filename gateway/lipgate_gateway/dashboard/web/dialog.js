// Modal forms. A form stays open, with its input, until the server has accepted it.

import { requestRefresh, STALL_TIMEOUT_MS } from "./api.js";
import { createElement, createMutedText, showToast } from "./dom.js";

const STALL_MESSAGE = "The gateway has not answered yet. It may still do this, even if you cancel.";

export function createInputField(label, name, attributes = {}) {
  const input = createElement("input", { name, autocomplete: "off", autocapitalize: "off", ...attributes });
  return createElement("label", {}, label, input);
}

export function createSelectField(label, name, values, selectedValue) {
  const options = values.map((value) => createElement("option", { selected: value === selectedValue }, value));
  return createElement("label", {}, label, createElement("select", { name }, options));
}

export const createFieldRow = (...fields) => createElement("div", { class: "field-row" }, fields);

// On closing, the focus returns to the opener or, if that is gone, to its region. Then `onClose` is called.
function openDialog(form, onClose) {
  const opener = document.activeElement;
  const region = opener.closest("[tabindex]");
  const dialog = createElement("dialog", { class: "card", "aria-label": form.querySelector("h2").textContent }, form);
  dialog.onclose = () => {
    dialog.remove();
    (opener.isConnected ? opener : region)?.focus({ preventScroll: true });
    onClose?.();
  };
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

function showCommandResult({ summary, files, notes }, onDismiss) {
  if (!files.length && !notes.length) {
    showToast(summary);
    onDismiss?.();
    return;
  }
  const keyFileInstructions = files.length > 0 && [
    createElement("p", {}, "Copy this key file from the gateway to the device. Keep it secret."),
    files.map((path) => createElement("code", {}, path)),
  ];
  const form = createElement(
    "form",
    { method: "dialog" },
    createElement("h2", {}, summary),
    keyFileInstructions,
    notes.map((note) => createMutedText("p", `Note: ${note}`)),
    createElement("div", { class: "toolbar" }, createElement("button", { class: "primary" }, "Done")),
  );
  openDialog(form, onDismiss);
}

function readFormValues(form) {
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
}

// `submit` receives the form's values by field name, and resolves to the API's command result. `onSuccess` is called
// once the user has seen that result.
export function openFormDialog({ title, description, fields = [], submitLabel, isDestructive, submit, onSuccess }) {
  const errorBanner = createElement("p", { class: "banner", role: "alert", hidden: true });
  const submitButton = createElement("button", { class: isDestructive ? "primary danger" : "primary" }, submitLabel);
  const cancelButton = createElement("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const { promise: closed, resolve: onClose } = Promise.withResolvers();

  function showMessage(text) {
    if (!dialog.open) showToast(text, "error");
    errorBanner.textContent = text;
    errorBanner.hidden = false;
  }

  async function handleSubmit(event) {
    event.preventDefault();
    if (submitButton.ariaDisabled) return;
    submitButton.ariaDisabled = "true"; // `disabled` would remove its focus
    const stallTimer = setTimeout(showMessage, STALL_TIMEOUT_MS, STALL_MESSAGE);
    try {
      const result = await submit(readFormValues(event.target));
      dialog.close();
      closed.then(() => showCommandResult(result, onSuccess));
    } catch (error) {
      showMessage(error.message);
    }
    clearTimeout(stallTimer);
    submitButton.ariaDisabled = null;
    requestRefresh();
  }

  const form = createElement(
    "form",
    { onsubmit: handleSubmit },
    createElement("h2", {}, title),
    description && createMutedText("p", description),
    fields,
    errorBanner,
    createElement("div", { class: "toolbar" }, cancelButton, submitButton),
  );
  const dialog = openDialog(form, onClose);
}
