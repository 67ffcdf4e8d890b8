// The API client, and the latest server state. Edits are sent one at a time, in order.

// Dispatches "statechange", "modelchange" and "labelrename".
export const eventBus = new EventTarget();
export let state = null;

let lastRequest = Promise.resolve();
let pendingEditCount = 0;
const undoStack = []; // the annotation events that this browser tab has recorded

/** GET `api/path`, or POST `body` to it as JSON. Return the parsed response, or throw its error. */
export async function fetchJson(path, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new Error("`steadfit review` has stopped. Start it again, and open its new URL.");
  }
  const payload = await response.json();
  if (!response.ok) throw new Error(payload.error);
  return payload;
}

/** Call `sendRequest` after all earlier requests settle, so that its response reflects them. */
export function enqueueRequest(sendRequest) {
  const result = lastRequest.then(sendRequest);
  lastRequest = result.catch(() => {});
  return result;
}

export async function refreshState() {
  setState(await enqueueRequest(() => fetchJson("state")));
}

/** Record `edits`, an array of [image view, label], as one event. A null label drops the image. */
export function recordDecisions(edits, isFromQueue = false) {
  const items = edits.map(([view, label]) => ({
    image: view.image,
    expected_event_number: view.last_event_number,
    label,
  }));
  return recordEvent("decide", { items, is_from_queue: isFromQueue });
}

/** Rename a class or tag. If `oldName` is null, add `newName`. */
export function saveLabelName(oldName, newName) {
  return recordEvent("label-name", { old_name: oldName, new_name: newName });
}

/** Return the last event of this browser tab, or else the last event in the log. */
export const getUndoTarget = () => undoStack.at(-1) ?? state.last_event;

export function undoLastEvent() {
  return submitEdit(async () => {
    const event = undoStack.pop() ?? (await fetchJson("state")).last_event;
    if (!event) throw new Error("There is nothing to undo.");
    return fetchJson("undo", { event_id: event.id });
  });
}

function recordEvent(path, body) {
  return submitEdit(async () => {
    const response = await fetchJson(path, body);
    undoStack.push(response.event);
    return response;
  });
}

async function submitEdit(sendRequest) {
  pendingEditCount += 1;
  try {
    const response = await enqueueRequest(sendRequest);
    setState(response.state);
    return response;
  } finally {
    pendingEditCount -= 1;
  }
}

function setState(newState) {
  const previousState = state;
  state = newState;
  eventBus.dispatchEvent(new Event("statechange"));
  if (previousState && previousState.model_version !== newState.model_version) {
    eventBus.dispatchEvent(new Event("modelchange"));
  }
}

addEventListener("beforeunload", (event) => pendingEditCount && event.preventDefault());
