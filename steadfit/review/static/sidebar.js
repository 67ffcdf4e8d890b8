// The sidebar: feature extraction progress, the metric estimate, and the class or tag names.

import { eventBus, saveLabelName, state } from "./client.js";
import {
  createElement,
  createSvgElement,
  findElement,
  formatCount,
  formatPercent,
  setChildren,
  showToast,
} from "./dom.js";
import { LABEL_SHORTCUTS } from "./label_bar.js";

const CHART_WIDTH = 260;
const CHART_HEIGHT = 120;
const CHART_MARGIN = { top: 6, right: 2, bottom: 18, left: 34 };

let renderedNamesJson = "";

function formatMetric(value, digits = 1) {
  if (!state.task.is_metric_ratio) return Number(value.toPrecision(digits + 2)).toString();
  return formatPercent(value, digits);
}

function renderProgress() {
  const section = findElement("#progress");
  const { extraction_progress: readyCount, image_count: imageCount } = state;
  section.hidden = readyCount === null;
  if (section.hidden) return;
  Object.assign(section.querySelector("progress"), { max: imageCount, value: readyCount });
  const progressText = `${formatCount(readyCount)} of ${formatCount(imageCount)}`;
  section.querySelector("p").textContent = `${progressText}. You can start labeling now.`;
}

function renderEstimate() {
  const { estimate, estimate_history: history } = state;
  const section = findElement("#estimate");
  const createParagraph = (text) => createElement("p", {}, text);
  const busyIndicator = state.is_fitting && createElement("i", { className: "busy" });
  const heading = createElement("h2", {}, `Estimated ${state.task.metric_title}`, busyIndicator);
  const countText = `${formatCount(state.labeled_count)} of ${formatCount(state.image_count)}`;
  const labeledText = `${countText} images are labeled.`;
  if (!estimate) {
    const isPending = state.extraction_progress !== null && state.labeled_count > 0;
    const hint = isPending
      ? "The estimate is pending."
      : "An estimate needs about 20 from the Label tab.";
    setChildren(section, heading, createParagraph(`${labeledText} ${hint}`));
    return;
  }
  const intervalText = ` ${formatMetric(estimate.low, 0)} to ${formatMetric(estimate.high, 0)}`;
  const sampleText = `${formatCount(estimate.scored_count)} that were not actively selected`;
  const originalValue = estimate.value_on_original_labels;
  const originalTitle = state.task.per_image_metric_title;
  const hasCurve = history.length > 1;
  setChildren(
    section,
    heading,
    createElement(
      "div",
      { className: "metric" },
      createElement("b", {}, formatMetric(estimate.value)),
      intervalText,
    ),
    hasCurve && createLearningCurve(history),
    createParagraph(`${labeledText} The estimate and its 95% interval use ${sampleText}.`),
    state.stand_in_backbone &&
      createParagraph(
        `This is the estimate for a linear probe on ${state.stand_in_backbone}. Train uses ` +
          "another model or preprocessing, so its score will differ.",
      ),
    originalValue !== null &&
      createParagraph(`On the original labels: ${originalTitle} ${formatMetric(originalValue)}.`),
    state.unlabeled_count > 0 &&
      hasCurve &&
      createParagraph("Stop when the curve plateaus and the interval is narrow enough."),
  );
}

/** Plot the estimates in `history` and their confidence band against the label count, as SVG. */
function createLearningCurve(history) {
  const { top, right, bottom, left } = CHART_MARGIN;
  const xMin = history[0].labeled_count;
  const xMax = history.at(-1).labeled_count;
  // The earliest intervals are so wide that they would dominate the y range.
  const laterPoints = history.slice(Math.floor(history.length / 4));
  const values = history.map((point) => point.value);
  const yMin = Math.min(...laterPoints.map((point) => point.low), ...values);
  const yMax = Math.max(...laterPoints.map((point) => point.high), ...values);
  const scaleX = (count) => left + ((count - xMin) / (xMax - xMin)) * (CHART_WIDTH - left - right);
  const scaleY = (value) => {
    const fraction = (Math.min(Math.max(value, yMin), yMax) - yMin) / (yMax - yMin || 1);
    return top + (1 - fraction) * (CHART_HEIGHT - bottom - top);
  };
  const formatPoints = (key) =>
    history.map((point) => `${scaleX(point.labeled_count)},${scaleY(point[key])}`);
  const bandPoints = [...formatPoints("high"), ...formatPoints("low").reverse()];
  const createTickLabel = (text, x, y, anchor) =>
    createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  return createSvgElement(
    "svg",
    {
      viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`,
      role: "img",
      "aria-label": "The estimate against the number of labels",
    },
    createSvgElement("polygon", { points: bandPoints.join(" ") }),
    createSvgElement("polyline", { points: formatPoints("value").join(" ") }),
    createTickLabel(formatMetric(yMax, 0), left - 4, scaleY(yMax) + 4, "end"),
    createTickLabel(formatMetric(yMin, 0), left - 4, scaleY(yMin), "end"),
    createTickLabel(formatCount(xMin), left, CHART_HEIGHT - 3, "start"),
    createTickLabel(`${formatCount(xMax)} labels`, CHART_WIDTH - right, CHART_HEIGHT - 3, "end"),
  );
}

function renderLabelNames() {
  const section = findElement("#label-names");
  const list = section.querySelector("ul");
  const namesJson = JSON.stringify(state.label_names);
  section.hidden = !state.task.has_label_names;
  if (namesJson === renderedNamesJson || list.contains(document.activeElement)) return;
  renderedNamesJson = namesJson;
  section.querySelector("h2").textContent = state.task.label_names_title;
  section.querySelector("form input").placeholder = `New ${state.task.noun}`;
  const createListItem = ({ name, count }, index) =>
    createElement(
      "li",
      {},
      createElement("kbd", {}, LABEL_SHORTCUTS[index]?.toUpperCase() ?? "/"),
      createRenameInput(name),
      createElement("span", {}, formatCount(count)),
    );
  setChildren(list, state.label_names.map(createListItem));
}

function createRenameInput(oldName) {
  const input = createElement("input", {
    value: oldName,
    maxLength: 200,
    title: "Click to rename",
    ariaLabel: `Rename ${oldName}`,
  });
  input.onkeydown = ({ key }) => {
    if (key === "Escape") input.value = oldName;
    if (key === "Enter" || key === "Escape") input.blur();
  };
  input.onchange = async () => {
    const newName = input.value.trim();
    const isMerge = state.label_names.some(({ name }) => name === newName);
    input.value = oldName;
    if (newName === oldName || (isMerge && !confirm(`Merge ${oldName} into ${newName}?`))) return;
    await saveLabelName(oldName, newName);
    eventBus.dispatchEvent(new Event("labelrename"));
  };
  return input;
}

findElement("#label-names form").onsubmit = async (event) => {
  event.preventDefault();
  const input = event.target.querySelector("input");
  const response = await saveLabelName(null, input.value);
  input.value = "";
  showToast(`Saved: ${response.event.description}. Press Esc to use the keyboard shortcuts again.`);
};

eventBus.addEventListener("statechange", () => {
  renderProgress();
  renderEstimate();
  renderLabelNames();
});
