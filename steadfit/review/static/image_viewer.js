// Displays one image with its heatmap overlay, inline or in the full-size dialog.
// A `view` is the API's JSON object for one image.

import { state } from "./client.js";
import {
  createButton,
  createElement,
  createMutedText,
  findElement,
  setChildren,
  showToast,
} from "./dom.js";

const MAX_PIXELATED_SIZE = 64;

export const heatmap = { isEnabled: false };

export const getImageUrl = (view, size) => `images/${view.image}/${size}`;

export function preloadImage(view) {
  new Image().src = getImageUrl(view, "large");
}

/** Create an element that scales the image to fit, with its heatmap if that is enabled. */
export function createImageFrame(view, size = "large") {
  const image = createElement("img", { src: getImageUrl(view, size), alt: view.id });
  const frame = createElement("div", { className: "frame" }, image);
  frame.style.setProperty("--aspect-ratio", view.width / view.height);
  frame.style.setProperty("--image-width", `${view.width}px`);
  frame.classList.toggle("pixelated", Math.max(view.width, view.height) <= MAX_PIXELATED_SIZE);
  if (heatmap.isEnabled && view.suggestion) {
    // The query string only bypasses the browser's cache after a refit.
    const src = `heatmaps/${view.image}?model_version=${state.model_version}`;
    frame.append(createElement("img", { src, alt: "", className: "heatmap" }));
    frame.classList.add("has-heatmap");
  }
  return createElement("div", { className: "viewport" }, frame);
}

/** Toggle heatmaps for all images. Show the reason if `view` cannot have one. */
export function toggleHeatmap(view) {
  heatmap.isEnabled = !heatmap.isEnabled;
  if (heatmap.isEnabled && view && !view.suggestion) {
    showToast(view.is_suggestion_hidden ? "A holdout image has no heatmap." : "No model yet.");
  }
}

export function openViewer(view) {
  const dialog = findElement("#viewer");
  const imageFrame = createImageFrame(view, "full");
  imageFrame.onclick = () => imageFrame.classList.toggle("zoomed");
  const onToggleHeatmap = () => {
    toggleHeatmap(view);
    openViewer(view);
  };
  dialog.onkeydown = ({ key }) => {
    if (key.toLowerCase() === "h") onToggleHeatmap();
    if (key.toLowerCase() === "f") dialog.close();
  };
  const toolbar = createElement(
    "div",
    { className: "toolbar" },
    createMutedText(`${view.id} · ${view.width}×${view.height} · click to zoom`),
    createButton("H", "Heatmap", onToggleHeatmap, heatmap.isEnabled ? "active" : ""),
    createButton("Esc", "Close", () => dialog.close()),
  );
  setChildren(dialog, toolbar, imageFrame);
  if (!dialog.open) dialog.showModal();
  dialog.focus();
}
