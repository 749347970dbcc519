// The operator's actions. Each is a dialog that posts one API operation.

import { postJson } from "./api.js";
import { createFieldRow, createInputField, createSelectField, openFormDialog } from "./dialog.js";
import { createElement, createMutedText } from "./dom.js";
import { selectDevice } from "./route.js";
import { isDistrusted } from "./states.js";

const PRIORITIES = ["low", "normal", "high", "urgent"];
const DEVICE_KINDS = ["node", "voice", "appliance"];
const AXES = [
  { name: "x", label: "x (m)" },
  { name: "y", label: "y (m)" },
  { name: "z", label: "Height (m)" },
];
const MAX_TEXT_LENGTH = 200;
const MOVE_CONSEQUENCES = {
  suspect: "This also clears its suspicion, so first make sure that the move explains the evidence.",
  quarantined: "Its quarantine stays.",
};

function createLocationFields({ room = "", floor = "", place: position = null } = {}) {
  return [
    createFieldRow(
      createInputField("Room", "room", { value: room, maxlength: MAX_TEXT_LENGTH }),
      createInputField("Floor", "floor", { value: floor, maxlength: MAX_TEXT_LENGTH }),
    ),
    createFieldRow(
      AXES.map(({ name, label }, index) =>
        createInputField(label, name, { type: "number", step: "any", value: position?.[index] }),
      ),
    ),
  ];
}

function parseLocation({ room, floor, x, y, z }) {
  if ((x || y || z) && !(x && y)) throw new Error("A position needs both x and y.");
  return { room, floor, place: x ? [x, y, z].map(Number) : null };
}

export function openEnrolDialog() {
  const kindField = createSelectField("Kind", "kind", DEVICE_KINDS);
  const groupsField = createInputField("Groups, separated by commas", "groups");
  groupsField.hidden = true;
  kindField.onchange = (event) => {
    groupsField.hidden = event.target.value !== "appliance";
  };

  let deviceName = null;

  function enrolDevice(values) {
    const groupNames = groupsField.hidden ? [] : values.groups.split(",");
    const groups = groupNames.map((name) => name.trim()).filter(Boolean);
    deviceName = values.name;
    const device = { name: deviceName, kind: values.kind, ...parseLocation(values), groups };
    return postJson("/api/enrol", { devices: [device] });
  }

  openFormDialog({
    title: "Enrol a device",
    description: "It gets a key of its own, and may speak nowhere until you grant it.",
    fields: [
      createFieldRow(createInputField("Name", "name", { required: true }), kindField),
      createLocationFields(),
      groupsField,
    ],
    submitLabel: "Enrol",
    submit: enrolDevice,
    onSuccess: () => selectDevice(deviceName),
  });
}

// `buildArguments` converts the form's values to the operation's arguments. Other options go to `openFormDialog`.
function createActionButton(label, operation, deviceName, options) {
  const { createFields, buildArguments = (values) => values, ...dialogOptions } = options;
  const submit = (values) => postJson(`/api/${operation}`, { name: deviceName, ...buildArguments(values) });
  const onclick = () => openFormDialog({ submitLabel: label, ...dialogOptions, fields: createFields?.(), submit });
  const className = dialogOptions.isDestructive ? "operator-only danger" : "operator-only";
  return createElement("button", { class: className, onclick }, label);
}

export function createDeviceActions(device) {
  const { name, kind, state } = device;
  const isThirdParty = kind === "stock";
  return [
    isDistrusted(state) &&
      createActionButton("Release", "release", name, {
        title: `Release ${name}?`,
        description: "Its current behaviour becomes its new baseline, so first make sure that it is not compromised.",
      }),
    state !== "quarantined" &&
      kind !== "appliance" &&
      createActionButton("Quarantine", "quarantine", name, {
        title: `Quarantine ${name}?`,
        description: "Its speech is cut at once, and it stays distrusted until you release it.",
        createFields: () => createInputField("Reason", "reason", { maxlength: MAX_TEXT_LENGTH }),
        isDestructive: true,
      }),
    (kind === "node" || isThirdParty) &&
      createActionButton("I moved it", "moved", name, {
        title: `Where is ${name} now?`,
        description: `Its baseline is learnt again at the new position. ${MOVE_CONSEQUENCES[state] ?? ""}`,
        submitLabel: "Save",
        ...(!isThirdParty && { createFields: () => createLocationFields(device), buildArguments: parseLocation }),
      }),
    !isThirdParty &&
      createActionButton("New key", "rotate", name, {
        title: `Give ${name} a new key?`,
        description: "The old key stops working at once, so the device is offline until it has the new file.",
      }),
    createActionButton("Remove", "remove", name, {
      title: `Remove ${name}?`,
      description: isThirdParty ? "It reappears if it sends again." : "Its key is never accepted again.",
      isDestructive: true,
      onSuccess: () => selectDevice(null),
    }),
  ];
}

function createGrantItem(deviceName, target, maxPriority) {
  const targetLabel = target === "*" ? "every appliance" : target;
  return createElement(
    "li",
    {},
    createElement("span", {}, targetLabel, createMutedText("span", `, up to ${maxPriority}`)),
    createActionButton("Revoke", "revoke", deviceName, {
      title: `Stop ${deviceName} speaking on ${target}?`,
      description: "What it is saying there is cut.",
      buildArguments: () => ({ to: target }),
    }),
  );
}

export function createGrantList({ name, grants }) {
  const items = Object.entries(grants).map(([target, maxPriority]) => createGrantItem(name, target, maxPriority));
  const grantButton = createActionButton("Grant", "grant", name, {
    title: `Let ${name} speak`,
    createFields: () => [
      createInputField("Appliance, group, or * for all", "to", { required: true }),
      createSelectField("Highest priority", "priority", PRIORITIES, "normal"),
    ],
  });
  const footer = createElement("li", {}, createMutedText("span", items.length ? "" : "Nowhere."), grantButton);
  return createElement("ul", {}, items, footer);
}
