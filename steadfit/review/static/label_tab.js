// The Label tab: the active learning queue, one image at a time.

import { recordDecisions, state } from "./client.js";
import {
  createButton,
  createElement,
  createMutedText,
  findElement,
  formatCount,
  formatLabel,
  setChildren,
} from "./dom.js";
import {
  createImageFrame,
  getImageUrl,
  heatmap,
  openViewer,
  preloadImage,
  toggleHeatmap,
} from "./image_viewer.js";
import { configureLabelBar } from "./label_bar.js";
import { PrefetchQueue } from "./queue.js";

const CAPTION_BY_REASON = {
  random: "Random holdout sample. It is used for the estimate, so it has no suggestion.",
  representative: "Representative of a cluster that has no label yet.",
  uncertain: "The model is most uncertain about this image.",
  undone: "Your decision was undone.",
};
const MAX_RECENT_EDITS = 12;

const queue = new PrefetchQueue("queue", (view) => view.image, renderTab);
let recentEdits = [];

export const labelTab = {
  isActive: false,
  onActivate: () => queue.reloadItems(),
  onModelChange: () => queue.refillItems(),
  onLabelRename: () => queue.reloadItems(),
  onUndo(changedViews) {
    removeRecentEdits(changedViews);
    const [view] = changedViews;
    if (view?.label === null && !view.is_dropped) {
      queue.prependItem({ ...view, reason: view.is_suggestion_hidden ? "random" : "undone" });
    } else {
      queue.reloadItems();
    }
  },
};

function renderTab() {
  if (!labelTab.isActive) return;
  const view = queue.currentItem;
  if (!view) {
    configureLabelBar(null);
    setChildren(
      findElement("#view"),
      queue.isLoaded ? createEmptyState() : createElement("p", { className: "empty" }, "…"),
    );
    return;
  }
  const caption = createElement(
    "div",
    { className: "caption" },
    CAPTION_BY_REASON[view.reason],
    createMutedText(view.id),
  );
  const imageFrame = createImageFrame(view);
  imageFrame.ondblclick = () => openViewer(view);
  setChildren(
    findElement("#view"),
    createElement("div", { className: "detail" }, caption, imageFrame, createRecentStrip()),
  );
  for (const upcomingView of queue.upcomingItems) preloadImage(upcomingView);

  const onToggleHeatmap = () => {
    toggleHeatmap(view);
    renderTab();
  };
  configureLabelBar({
    targetKey: `label ${view.image}`,
    submitLabel,
    suggestion: view.suggestion,
    actions: [
      { shortcut: "S", text: "Skip", handler: () => queue.skipItem() },
      { shortcut: "X", text: "Drop", handler: () => submitLabel(null) },
      {
        shortcut: "H",
        text: "Heatmap",
        handler: onToggleHeatmap,
        className: heatmap.isEnabled ? "active" : "",
      },
      { shortcut: "F", text: "Full size", handler: () => openViewer(view) },
    ],
  });
}

function submitLabel(label) {
  const view = queue.currentItem;
  recentEdits = [{ view, label }, ...recentEdits].slice(0, MAX_RECENT_EDITS);
  const saveRequest = recordDecisions([[view, label]], true);
  saveRequest.catch(() => removeRecentEdits([view]));
  queue.completeItem(saveRequest);
}

function removeRecentEdits(views) {
  recentEdits = recentEdits.filter(({ view }) => !views.some(({ image }) => image === view.image));
}

function createRecentStrip() {
  const tiles = recentEdits.map(({ view, label }) =>
    createElement(
      "figure",
      { title: view.id },
      createElement("img", { src: getImageUrl(view, "large"), alt: "" }),
      createElement("figcaption", {}, label ? formatLabel(label) : "dropped"),
    ),
  );
  return createElement("div", { className: "recent" }, tiles);
}

function createEmptyState() {
  const skippedCount = queue.skippedRows.size;
  const isExtracting = state.extraction_progress !== null;
  let text = "All images are labeled. The Check tab lists possible label errors.";
  if (skippedCount) text = `Only the ${formatCount(skippedCount)} that you skipped are left.`;
  else if (state.unlabeled_count && isExtracting) text = "Computing the features of more images.";
  const restoreButton =
    skippedCount > 0 && createButton("", "Show them again", () => queue.restoreSkippedItems());
  return createElement("div", { className: "empty" }, createElement("p", {}, text), restoreButton);
}
