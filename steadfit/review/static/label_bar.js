// The footer bar for entering a label: a class, a set of tags, or a number.

import { eventBus, state } from "./client.js";
import {
  createButton,
  createElement,
  findElement,
  formatLabel,
  formatPercent,
  setChildren,
} from "./dom.js";

// One per class or tag, in order. The missing letters are reserved for the page's actions.
export const LABEL_SHORTCUTS = "1234567890qwertyuiopdgjlcvbn";
const MAX_LABEL_BUTTONS = 20;

const isNumeric = () => state.task.input_kind === "numeric";
const isMultipleChoice = () => state.task.input_kind === "multiple_choice";

let config = null;
let selectedTags = new Set();
let renderedNamesJson = "";

const nameList = createElement("datalist", { id: "label-name-options" });
const input = createElement("input", { autocomplete: "off", maxLength: 200, id: "label-input" });
input.setAttribute("list", nameList.id);
const labelButtons = createElement("div", { className: "buttons" });
const confirmContainer = createElement("div", { className: "buttons" });
const actionButtons = createElement("div", { className: "buttons actions" });
findElement("#label-bar").append(
  labelButtons,
  createElement("div", { className: "row" }, confirmContainer, input, nameList, actionButtons),
);

/**
 * Show the bar for `newConfig`, or hide it if that is null. Its properties are:
 * - `targetKey`: identifies the images. When it changes, the input and the selected tags reset.
 * - `submitLabel`: called with the entered label. Without it, only `actions` are enabled.
 * - `label`, `suggestion`: the image's current label and suggestion, if any.
 * - `actions`: an array of `{ shortcut, text, handler, className }`.
 */
export function configureLabelBar(newConfig) {
  if (newConfig?.targetKey !== config?.targetKey) {
    selectedTags = new Set(newConfig?.label ?? newConfig?.suggestion?.label ?? []);
    input.value = "";
  }
  config = newConfig;
  renderLabelBar();
}

/** Handle a keydown `event`, and return whether the bar consumed it. */
export function handleLabelBarKey(event) {
  if (!config) return false;
  const key = event.key.toLowerCase();
  if (event.target === input) {
    if (key === "enter") submitInput();
    if (key === "escape") input.blur();
    return key === "enter";
  }
  const action = config.actions.find(({ shortcut }) => shortcut.toLowerCase() === key);
  const nameIndex = key.length === 1 ? LABEL_SHORTCUTS.indexOf(key) : -1;
  if (action) action.handler();
  else if (!config.submitLabel) return false;
  else if (key === "enter") confirmLabel();
  else if (key === "/") input.focus();
  else if (isNumeric() && /^[\d.,-]$/.test(key)) startNumberInput(event.key);
  else if (state.label_names[nameIndex]) selectName(state.label_names[nameIndex].name);
  else return false;
  return true;
}

function renderLabelBar() {
  findElement("#label-bar").hidden = !config;
  if (!config) return;
  const nameButtons = state.label_names.map(({ name }, index) => {
    const isSelected = isMultipleChoice() && selectedTags.has(name);
    const shortcut = LABEL_SHORTCUTS[index]?.toUpperCase();
    const button = createButton(shortcut, name, () => selectName(name), isSelected ? "active" : "");
    button.disabled = !config.submitLabel;
    return index < MAX_LABEL_BUTTONS || isSelected ? button : null;
  });
  const nameOptions = state.label_names.map(({ name }) => createElement("option", { value: name }));
  const createActionButton = ({ shortcut, text, handler, className }) =>
    createButton(shortcut, text, handler, className);
  setChildren(labelButtons, nameButtons);
  setChildren(confirmContainer, createConfirmButton());
  setChildren(nameList, nameOptions);
  setChildren(actionButtons, config.actions.map(createActionButton));
  input.disabled = !config.submitLabel;
  input.placeholder = input.ariaLabel = getPlaceholder();
  input.inputMode = isNumeric() ? "decimal" : "text";
}

function getPlaceholder() {
  const { noun } = state.task;
  if (isNumeric()) return `Type a ${noun}, then Enter`;
  return state.label_names.length ? `/  Other or new ${noun}` : `/  Type its ${noun}, then Enter`;
}

function createConfirmButton() {
  if (!config.submitLabel) return null;
  if (isMultipleChoice()) {
    return createButton("Enter", formatLabel([...selectedTags]), confirmLabel, "primary");
  }
  if (!config.suggestion) return null;
  const { label, confidence } = config.suggestion;
  const confidenceText = confidence ? ` · ${formatPercent(confidence)}` : "";
  return createButton("Enter", formatLabel(label) + confidenceText, confirmLabel, "primary");
}

/** Submit `name` as the label or, for tags, toggle it. */
function selectName(name) {
  if (!isMultipleChoice()) return config.submitLabel([name]);
  if (!selectedTags.delete(name)) selectedTags.add(name);
  renderLabelBar();
}

/** Submit the selected tags, or else the suggestion. */
function confirmLabel() {
  if (isMultipleChoice()) config.submitLabel([...selectedTags]);
  else if (config.suggestion) config.submitLabel(config.suggestion.label);
}

function submitInput() {
  const text = input.value.trim();
  input.value = "";
  input.blur();
  if (!text) return confirmLabel();
  const match = state.label_names.find(({ name }) => name.toLowerCase() === text.toLowerCase());
  selectName(match?.name ?? text);
}

function startNumberInput(firstCharacter) {
  input.focus();
  input.value = firstCharacter;
}

eventBus.addEventListener("statechange", () => {
  const namesJson = JSON.stringify(state.label_names.map(({ name }) => name));
  if (namesJson !== renderedNamesJson) renderLabelBar();
  renderedNamesJson = namesJson;
});
