// A prefetched queue of items that advances optimistically, before the server confirms an edit.

import { enqueueRequest, fetchJson } from "./client.js";
import { showToast } from "./dom.js";

const REFILL_THRESHOLD = 5;
const PRELOAD_COUNT = 3;

export class PrefetchQueue {
  items = [];
  skippedRows = new Set();
  isLoaded = false;
  #pendingRows = new Set(); // edited locally, but an in-flight response may still list them

  /**
   * `path` is the API route of the items, and `getRow` returns an item's image row.
   * `onChange` is called whenever the current item may have changed.
   */
  constructor(path, getRow, onChange) {
    Object.assign(this, { path, getRow, onChange });
  }

  get currentItem() {
    return this.items[0];
  }

  /** The next items, whose images should be preloaded. */
  get upcomingItems() {
    return this.items.slice(1, 1 + PRELOAD_COUNT);
  }

  /** Replace all items. */
  reloadItems() {
    return this.#fetchItems(false);
  }

  /** Replace all items but the current one, so that a key press cannot label another image. */
  refillItems() {
    return this.#fetchItems(true);
  }

  skipItem() {
    this.skippedRows.add(this.getRow(this.items.shift()));
    this.#showNextItem();
  }

  restoreSkippedItems() {
    this.skippedRows.clear();
    this.reloadItems();
  }

  /** Remove the current item, whose edit is the promise `saveRequest`. Reload if that rejects. */
  async completeItem(saveRequest) {
    const row = this.getRow(this.items.shift());
    this.#pendingRows.add(row);
    this.#showNextItem();
    try {
      await saveRequest;
      enqueueRequest(() => this.#pendingRows.delete(row));
    } catch (error) {
      showToast(`Not saved. ${error.message}`, true);
      this.#pendingRows.delete(row);
      await this.reloadItems();
    }
  }

  prependItem(item) {
    const row = this.getRow(item);
    this.#pendingRows.delete(row);
    this.items = [item, ...this.items.filter((other) => this.getRow(other) !== row)];
    this.onChange();
  }

  async #fetchItems(keepCurrentItem) {
    const newItems = await enqueueRequest(() =>
      fetchJson(this.path, { skipped_rows: [...this.skippedRows] }),
    );
    const keptItems = keepCurrentItem ? this.items.slice(0, 1) : [];
    const excludedRows = new Set([
      ...keptItems.map(this.getRow),
      ...this.#pendingRows,
      ...this.skippedRows,
    ]);
    this.items = [...keptItems, ...newItems.filter((item) => !excludedRows.has(this.getRow(item)))];
    this.isLoaded = true;
    if (!keptItems.length) this.onChange();
  }

  #showNextItem() {
    this.isLoaded = this.items.length > 0;
    this.onChange();
    if (this.items.length < REFILL_THRESHOLD) this.refillItems();
  }
}
