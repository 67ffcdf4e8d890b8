// The Browse tab: a filterable grid of images, with bulk edits of the selection.

import { enqueueRequest, fetchJson, recordDecisions, state } from "./client.js";
import { createConfusionMatrix } from "./confusion_matrix.js";
import {
  createButton,
  createElement,
  createMutedText,
  findElement,
  formatCount,
  formatLabel,
  setChildren,
  showToast,
} from "./dom.js";
import { getImageUrl, openViewer } from "./image_viewer.js";
import { configureLabelBar } from "./label_bar.js";

const STATUS_TITLES = {
  all: "All images",
  labeled: "Labeled",
  unlabeled: "Unlabeled",
  mispredicted: "Prediction differs",
  edited: "Edited in review",
  dropped: "Dropped",
};

let query = { status: "all" };
let imageViews = [];
let totalCount = 0;
let selectedRows = new Set();
let anchorIndex = null; // index in `imageViews` of the last clicked tile
let latestRequestId = 0;
let isMatrixVisible = false;

const filterBar = createElement("div", { className: "filters" });
const matrixContainer = createElement("div", { className: "matrix" });
const grid = createElement("div", { className: "grid" });
const loadMoreButton = createElement("button", {
  className: "load-more",
  onclick: () => loadImages(imageViews.length),
});
const container = createElement(
  "div",
  { className: "browse" },
  filterBar,
  matrixContainer,
  grid,
  loadMoreButton,
);

export const browseTab = {
  isActive: false,
  onActivate: () => Promise.all([loadImages(), renderMatrix()]),
  onModelChange: renderMatrix,
  onLabelRename: clearLabelFilters,
  onUndo: (changedViews) =>
    changedViews.length ? updateImageViews(changedViews) : clearLabelFilters(),
};

/** Load the page of `query` at `offset`. An `offset` of 0 replaces the grid, others extend it. */
async function loadImages(offset = 0) {
  const requestId = ++latestRequestId;
  const parameters = Object.entries({ ...query, offset }).filter(([, value]) => value !== null);
  const response = await enqueueRequest(() =>
    fetchJson(`browse?${new URLSearchParams(parameters)}`),
  );
  if (requestId !== latestRequestId || !browseTab.isActive) return;
  if (!offset) {
    imageViews = [];
    selectedRows = new Set();
    anchorIndex = null;
  }
  const loadedRows = new Set(imageViews.map(({ image }) => image));
  imageViews.push(...response.images.filter(({ image }) => !loadedRows.has(image)));
  totalCount = response.total_count;
  if (!container.isConnected) setChildren(findElement("#view"), container);
  if (!offset) container.scrollTop = 0;
  renderTab();
}

/** Merge `changes` into `query` and reload. Restore the previous query if the request fails. */
function updateQuery(changes) {
  const previousQuery = query;
  query = { ...query, ...changes };
  loadImages().catch((error) => {
    query = previousQuery;
    showToast(error.message, true);
  });
}

function clearLabelFilters() {
  updateQuery({ label_name: null, predicted_class: null });
}

function renderTab() {
  const { noun, has_label_names: hasLabelNames, has_confusion_matrix: hasMatrix } = state.task;
  const nameOptions = state.label_names.map(({ name }) => [name, name]);
  const splitOptions = ["train", "val", "test"].map((split) => [split, split]);
  const createChip = (text, key) =>
    createButton("", `${text} ✕`, () => updateQuery({ [key]: null }), "active");
  setChildren(
    filterBar,
    createFilterMenu("status", "Status", Object.entries(STATUS_TITLES)),
    hasLabelNames && createFilterMenu("label_name", noun, [["", `Any ${noun}`], ...nameOptions]),
    createFilterMenu("split", "Split", [["", "Any split"], ...splitOptions]),
    hasMatrix &&
      createButton("", "Confusion matrix", toggleMatrix, isMatrixVisible ? "active" : ""),
    query.predicted_class != null &&
      createChip(`predicted ${query.predicted_class}`, "predicted_class"),
    query.similar_to != null && createChip("most similar first", "similar_to"),
    createMutedText(`${formatCount(totalCount)} images`),
  );
  setChildren(
    grid,
    imageViews.length ? imageViews.map(createTile) : createElement("p", {}, "No image matches."),
  );
  loadMoreButton.hidden = imageViews.length >= totalCount;
  loadMoreButton.textContent = `Show more (${formatCount(totalCount - imageViews.length)} left)`;
  updateLabelBar();
}

/** Create a dropdown that sets `query[key]`. `options` is an array of [value, text]. */
function createFilterMenu(key, ariaLabel, options) {
  const optionElements = options.map(([value, text]) =>
    createElement("option", { value, selected: value === (query[key] ?? "") }, text),
  );
  const onchange = ({ target }) =>
    updateQuery({ [key]: target.value || null, predicted_class: null });
  return createElement("select", { onchange, ariaLabel }, optionElements);
}

async function toggleMatrix() {
  isMatrixVisible = !isMatrixVisible;
  renderTab();
  await renderMatrix();
}

async function renderMatrix() {
  const filterByCell = (actual, predicted) =>
    updateQuery({
      status: "all",
      label_name: actual,
      predicted_class: predicted,
      similar_to: null,
    });
  const matrix =
    isMatrixVisible && createConfusionMatrix(await fetchJson("confusion"), filterByCell);
  setChildren(matrixContainer, matrix);
}

function createTile(view, index) {
  const suggestionText = view.suggestion && formatLabel(view.suggestion.label);
  const labelText = view.label && formatLabel(view.label);
  const suggestionClass = labelText && state.task.has_label_names ? "mismatch" : "muted";
  const caption = createElement(
    "figcaption",
    {},
    createElement("b", {}, view.is_dropped ? "dropped" : (labelText ?? "")),
    suggestionText &&
      suggestionText !== labelText &&
      createElement("span", { className: suggestionClass }, `${suggestionText}?`),
  );
  const thumbnail = createElement("img", {
    src: getImageUrl(view, "small"),
    alt: view.id,
    loading: "lazy",
  });
  const tile = createElement("figure", { title: view.id }, thumbnail, caption);
  tile.onclick = (event) => selectTile(index, event.shiftKey);
  tile.ondblclick = () => openViewer(view);
  tile.classList.toggle("selected", selectedRows.has(view.image));
  tile.classList.toggle("dropped", view.is_dropped);
  return tile;
}

/** Toggle the tile at `index` or, if `isRange`, select all tiles from the anchor to it. */
function selectTile(index, isRange) {
  if (isRange && anchorIndex !== null) {
    const range = imageViews.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1);
    for (const { image } of range) selectedRows.add(image);
  } else if (!selectedRows.delete(imageViews[index].image)) {
    selectedRows.add(imageViews[index].image);
  }
  anchorIndex = index;
  renderSelection();
}

function toggleSelectAll() {
  selectedRows = new Set(selectedRows.size ? [] : imageViews.map(({ image }) => image));
  renderSelection();
}

function getSelectedViews() {
  return imageViews.filter(({ image }) => selectedRows.has(image));
}

function renderSelection() {
  for (const [index, { image }] of imageViews.entries()) {
    grid.children[index].classList.toggle("selected", selectedRows.has(image));
  }
  updateLabelBar();
}

async function submitLabel(label) {
  const selectedViews = getSelectedViews();
  selectedRows = new Set();
  renderSelection();
  try {
    const response = await recordDecisions(selectedViews.map((view) => [view, label]));
    showToast(`Saved: ${response.event.description}`);
    updateImageViews(response.images);
  } catch (error) {
    showToast(`Not saved. ${error.message}`, true);
    await loadImages();
  }
}

/** Apply `changedViews` without filtering again, so that no tile moves under the pointer. */
function updateImageViews(changedViews) {
  const changedViewByRow = new Map(changedViews.map((view) => [view.image, view]));
  imageViews = imageViews.map((view) => changedViewByRow.get(view.image) ?? view);
  if (browseTab.isActive) renderTab();
}

function updateLabelBar() {
  const selectedViews = getSelectedViews();
  const anchorView = imageViews[anchorIndex];
  const primaryView = selectedRows.has(anchorView?.image) ? anchorView : selectedViews[0];
  const selectText = primaryView ? `Deselect ${formatCount(selectedViews.length)}` : "Select all";
  const actions = [{ shortcut: "A", text: selectText, handler: toggleSelectAll }];
  if (primaryView) {
    const sortBySimilarity = () =>
      updateQuery({ similar_to: primaryView.image, label_name: null, predicted_class: null });
    actions.push(
      { shortcut: "X", text: "Drop", handler: () => submitLabel(null) },
      { shortcut: "M", text: "More like this", handler: sortBySimilarity },
      { shortcut: "F", text: "Full size", handler: () => openViewer(primaryView) },
    );
  }
  const singleView = selectedViews.length === 1 ? primaryView : null;
  configureLabelBar({
    targetKey: `browse ${singleView?.image ?? Boolean(primaryView)}`,
    submitLabel: primaryView && submitLabel,
    label: singleView?.label,
    suggestion: singleView?.suggestion,
    actions,
  });
}
