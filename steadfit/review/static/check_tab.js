// The Check tab: likely label errors, and duplicates with different labels or splits.

import { recordDecisions, state } from "./client.js";
import {
  createButton,
  createElement,
  createMutedText,
  findElement,
  formatCount,
  formatLabel,
  formatPercent,
  setChildren,
} from "./dom.js";
import {
  createImageFrame,
  heatmap,
  openViewer,
  preloadImage,
  toggleHeatmap,
} from "./image_viewer.js";
import { configureLabelBar } from "./label_bar.js";
import { PrefetchQueue } from "./queue.js";

const queue = new PrefetchQueue("issues", (issue) => issue.images[0].image, renderTab);
let activeIndex = 0; // the image of a pair that the keyboard shortcuts apply to
let renderedIssue = null;

export const checkTab = {
  isActive: false,
  onActivate: () => queue.reloadItems(),
  onModelChange: () => queue.refillItems(),
  onLabelRename: () => queue.reloadItems(),
  async onUndo([view]) {
    await queue.reloadItems();
    const hasUndoneImage = ({ images }) => images.some(({ image }) => image === view?.image);
    const fallbackIssue = view?.label && { kind: "label", images: [view] };
    const issue = queue.items.find(hasUndoneImage) ?? fallbackIssue;
    if (issue) queue.prependItem(issue);
  },
  onKeyDown({ key }) {
    if (key === "ArrowLeft") activateImage(0);
    if (key === "ArrowRight") activateImage(1);
  },
};

function renderTab() {
  if (!checkTab.isActive) return;
  const issue = queue.currentItem;
  if (issue !== renderedIssue) activeIndex = 0;
  renderedIssue = issue;
  if (!issue) {
    configureLabelBar(null);
    setChildren(
      findElement("#view"),
      queue.isLoaded ? createEmptyState() : createElement("p", { className: "empty" }, "…"),
    );
    return;
  }
  const isPair = issue.images.length > 1;
  const figures = issue.images.map((view, index) => createFigure(view, index, isPair));
  const hint = isPair && createMutedText("← and → select one");
  const caption = createElement("div", { className: "caption" }, describeIssue(issue), hint);
  const figureRow = createElement("div", { className: "issue-images" }, figures);
  setChildren(
    findElement("#view"),
    createElement("div", { className: "detail" }, caption, figureRow),
  );
  for (const view of queue.upcomingItems.flatMap(({ images }) => images)) preloadImage(view);
  updateLabelBar(issue, issue.images[activeIndex]);
}

function describeIssue(issue) {
  const duplicates = issue.is_exact_duplicate ? "Exact duplicates" : "Near duplicates";
  if (issue.kind === "conflict") {
    return `${duplicates} with different labels. Select one, and relabel or drop it.`;
  }
  if (issue.kind === "leak") {
    return `${duplicates} in different splits, which inflates the score. Drop one, or keep both.`;
  }
  if (issue.kind === "superseded") {
    const { label } = issue.images[0].superseded_annotation;
    const edit = label ? `labeled it ${formatLabel(label)}` : "dropped it";
    return `You ${edit}. The source label has since changed, and applies until your next edit.`;
  }
  return "Possible label error. The prediction may be wrong instead.";
}

function createFigure(view, index, isPair) {
  const { suggestion } = view;
  const isMismatch = suggestion && formatLabel(suggestion.label) !== formatLabel(view.label);
  const confidenceText = suggestion?.confidence ? ` (${formatPercent(suggestion.confidence)})` : "";
  const caption = createElement(
    "figcaption",
    {},
    createElement("b", {}, formatLabel(view.label)),
    isMismatch &&
      createElement(
        "span",
        { className: "mismatch" },
        `predicted: ${formatLabel(suggestion.label)}${confidenceText}`,
      ),
    createMutedText([view.split, view.id].filter(Boolean).join(" · ")),
  );
  const className = isPair && index === activeIndex ? "active" : "";
  const figure = createElement("figure", { className }, createImageFrame(view), caption);
  figure.onclick = () => activateImage(index);
  figure.ondblclick = () => openViewer(view);
  return figure;
}

function activateImage(index) {
  if (index === activeIndex || !queue.currentItem?.images[index]) return;
  activeIndex = index;
  renderTab();
}

function updateLabelBar(issue, activeView) {
  const submitEdits = (edits) => queue.completeItem(recordDecisions(edits));
  const submitLabel = (label) => submitEdits([[activeView, label]]);
  // Exact duplicates have the same content hash, so they get the same label.
  const isExactConflict = issue.is_exact_duplicate && issue.kind === "conflict";
  const viewsToKeep = isExactConflict ? [activeView] : issue.images;
  const keepLabels = () => submitEdits(viewsToKeep.map((view) => [view, view.label]));
  const keepText = viewsToKeep.length > 1 ? "Keep both" : `Keep ${formatLabel(activeView.label)}`;
  const supersededLabel = activeView.superseded_annotation?.label;
  const onToggleHeatmap = () => {
    toggleHeatmap(activeView);
    renderTab();
  };
  configureLabelBar({
    targetKey: `check ${activeView.image}`,
    submitLabel,
    label: activeView.label,
    suggestion: supersededLabel ? { label: supersededLabel } : activeView.suggestion,
    actions: [
      { shortcut: "K", text: keepText, handler: keepLabels },
      { shortcut: "S", text: "Skip", handler: () => queue.skipItem() },
      { shortcut: "X", text: "Drop", handler: () => submitLabel(null) },
      {
        shortcut: "H",
        text: "Heatmap",
        handler: onToggleHeatmap,
        className: heatmap.isEnabled ? "active" : "",
      },
      { shortcut: "F", text: "Full size", handler: () => openViewer(activeView) },
    ],
  });
}

function createEmptyState() {
  const skippedCount = queue.skippedRows.size;
  let text =
    "No issues now. A weak model flags no labels, and near duplicates are found only by training.";
  if (skippedCount) text = `Only the ${formatCount(skippedCount)} that you skipped are left.`;
  else if (state.is_fitting && !state.model_version) text = "Features are still being computed.";
  const restoreButton =
    skippedCount > 0 && createButton("", "Show them again", () => queue.restoreSkippedItems());
  return createElement("div", { className: "empty" }, createElement("p", {}, text), restoreButton);
}
