// The entry point: tab routing, keyboard shortcuts, and polling of the server state.

import { browseTab } from "./browse_tab.js";
import { checkTab } from "./check_tab.js";
import { eventBus, getUndoTarget, refreshState, state, undoLastEvent } from "./client.js";
import { createElement, findElement, formatCount, setChildren, showToast } from "./dom.js";
import { configureLabelBar, handleLabelBarKey } from "./label_bar.js";
import { labelTab } from "./label_tab.js";
import "./sidebar.js";
import "./train_dialog.js";

const TAB_BY_HASH = new Map([
  ["#label", labelTab],
  ["#check", checkTab],
  ["#browse", browseTab],
]);
const FITTING_POLL_INTERVAL_MS = 200;
const IDLE_POLL_INTERVAL_MS = 1000;

let activeTab = null;

function getDefaultHash() {
  return state.unlabeled_count ? "#label" : "#check";
}

function switchTab() {
  const hash = TAB_BY_HASH.has(location.hash) ? location.hash : getDefaultHash();
  if (activeTab) activeTab.isActive = false;
  activeTab = TAB_BY_HASH.get(hash);
  activeTab.isActive = true;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === hash ? "page" : null;
    link.blur();
  }
  configureLabelBar(null);
  setChildren(findElement("#view"));
  return activeTab.onActivate();
}

function renderHeader() {
  const formatBadge = (count) => (count ? formatCount(count) : "");
  findElement("#project").textContent = state.project;
  findElement("#unlabeled-count").textContent = formatBadge(state.unlabeled_count);
  findElement("#issue-count").textContent = formatBadge(state.issue_count);
  const undoTarget = getUndoTarget();
  Object.assign(findElement("#undo"), {
    disabled: !undoTarget,
    title: undoTarget ? `Undo ${undoTarget.description}` : "",
  });
  const notesElement = findElement("#notes");
  if (notesElement.textContent !== state.notes.join("")) {
    const paragraphs = state.notes.map((note) => createElement("p", {}, note));
    setChildren(notesElement, paragraphs);
  }
}

async function handleUndo() {
  findElement("#undo").blur();
  const { event, images } = await undoLastEvent();
  showToast(`Undid ${event.description}`);
  await activeTab.onUndo(images);
}

function handleKeyDown(event) {
  const isUndo = event.key.toLowerCase() === "z";
  const isTyping = event.target.matches("input, select");
  if (findElement("dialog[open]") || event.altKey) return;
  if ((event.ctrlKey || event.metaKey) && !isUndo) return;
  if (event.key === "Enter" && event.target.matches("button, a")) return;
  if (isTyping && event.target.id !== "label-input") {
    if (event.key === "Escape") event.target.blur();
  } else if (event.repeat && !isTyping) {
    event.preventDefault(); // auto-repeat would label images that the user has not seen
  } else if (isUndo && !isTyping) {
    event.preventDefault();
    handleUndo();
  } else if (handleLabelBarKey(event)) {
    event.preventDefault();
  } else if (!isTyping) {
    activeTab.onKeyDown?.(event);
  }
}

async function pollState() {
  try {
    await refreshState();
  } catch (error) {
    showToast(error.message, true);
  }
  setTimeout(pollState, state.is_fitting ? FITTING_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
}

addEventListener("unhandledrejection", ({ reason }) => showToast(reason.message, true));
eventBus.addEventListener("statechange", renderHeader);
await refreshState();
eventBus.addEventListener("modelchange", () => activeTab.onModelChange());
eventBus.addEventListener("labelrename", () => activeTab.onLabelRename());
addEventListener("hashchange", switchTab);
addEventListener("keydown", handleKeyDown);
findElement("#undo").onclick = handleUndo;
pollState();
await switchTab();
