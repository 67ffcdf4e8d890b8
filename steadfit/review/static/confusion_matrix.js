// The confusion matrix, with a button in each nonzero cell.

import { state } from "./client.js";
import { createElement, formatCount } from "./dom.js";

const MAX_TABLE_CLASSES = 12;
const MAX_ERROR_BUTTONS = 24;

/**
 * Render `cells` as a table or, with many classes, as a list of the most frequent errors.
 * A click calls `onSelectCell` with the actual and the predicted class.
 */
export function createConfusionMatrix(cells, onSelectCell) {
  const classes = state.label_names.filter(({ count }) => count).map(({ name }) => name);
  if (!cells.length) return createElement("p", {}, "There is no model yet.");
  if (classes.length > MAX_TABLE_CLASSES) return createErrorList(cells, onSelectCell);

  const createCell = (actual, predicted) => {
    const count = cells.find(
      (cell) => cell.actual === actual && cell.predicted === predicted,
    )?.count;
    const properties = {
      className: actual === predicted ? "correct" : "incorrect",
      onclick: () => onSelectCell(actual, predicted),
      title: `labeled ${actual}, predicted ${predicted}`,
    };
    return createElement(
      "td",
      {},
      count && createElement("button", properties, formatCount(count)),
    );
  };
  const createHeaderCell = (name) => createElement("th", { title: name }, name);
  const createRow = (actual) => {
    const rowCells = classes.map((predicted) => createCell(actual, predicted));
    return createElement("tr", {}, createHeaderCell(actual), rowCells);
  };
  const cornerCell = createElement("th", {}, "label ↓  predicted →");
  const headerRow = createElement("tr", {}, cornerCell, classes.map(createHeaderCell));
  return createElement("table", {}, headerRow, classes.map(createRow));
}

function createErrorList(cells, onSelectCell) {
  const errorCells = cells.filter(({ actual, predicted }) => actual !== predicted);
  const buttons = errorCells.slice(0, MAX_ERROR_BUTTONS).map(({ actual, predicted, count }) => {
    const onclick = () => onSelectCell(actual, predicted);
    return createElement("button", { onclick }, `${actual} → ${predicted} · ${count}`);
  });
  return createElement("div", { className: "buttons" }, buttons);
}
