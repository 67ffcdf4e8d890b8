// DOM and formatting helpers. Strings are only inserted as text nodes, never parsed as HTML.

const TOAST_DURATION_MS = 2_000;
const ERROR_TOAST_DURATION_MS = 10_000;

let toastTimer;

export const findElement = (selector) => document.querySelector(selector);

/** Create an HTML element with the DOM `properties`, and `children` as in `setChildren`. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  setChildren(element, ...children);
  return element;
}

/** Replace the children of `element`. Flatten arrays, and skip falsy values other than "". */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child || child === ""));
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Create a button that displays `shortcut`. A click blurs it, so Enter cannot trigger it again. */
export function createButton(shortcut, text, handler, className = "") {
  const onclick = (event) => {
    event.currentTarget.blur();
    handler();
  };
  const shortcutHint = shortcut && createElement("kbd", {}, shortcut);
  const caption = createElement("span", {}, text);
  return createElement("button", { className, onclick }, shortcutHint, caption);
}

export const createMutedText = (text) => createElement("span", { className: "muted" }, text);

export const formatCount = (count) => count.toLocaleString("en");
export const formatPercent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;
export const formatLabel = (label) => label.join(", ") || "no tags";

export function showToast(text, isError = false) {
  const toast = findElement("#toast");
  toast.textContent = text;
  toast.className = isError ? "error" : "";
  toast.hidden = false;
  clearTimeout(toastTimer);
  const hideToast = () => {
    toast.hidden = true;
  };
  toastTimer = setTimeout(hideToast, isError ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}
