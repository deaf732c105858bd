// The playground's controls: the key, the columns, sending and stopping.

import { describeServer } from "./api.js";
import { Attachments } from "./attachments.js";
import { Column } from "./column.js";

// Browsers open six connections to a server, so a seventh stream would wait and seem slow.
const MAX_COLUMNS = 6;
const ADAPTERS_AT_FIRST = 2;
const NUMBER_FIELDS = ["max_tokens", "temperature", "top_p", "seed"];

const byId = (id) => document.getElementById(id);
const [composer, textBox] = [byId("composer"), byId("text")];
const isChat = () => composer.elements.mode.value === "chat";

const columns = [];
// The key stays in this variable: not in storage, the address or copied code.
const server = { key: "", baseModel: "", adapters: [] };
const attachments = new Attachments(composer, complain);
let running = null;

function complain(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = message === "";
}

function refreshControls() {
  const isBusy = running !== null;
  for (const control of [byId("send"), byId("clear"), ...composer.elements.mode]) control.disabled = isBusy;
  byId("stop").disabled = !isBusy;
  byId("add").disabled = columns.length === MAX_COLUMNS;
  for (const column of columns) column.removeButton.disabled = isBusy || columns.length === 1;
  textBox.placeholder = isChat() ? "A message for every column" : "A text for every column to continue";
  byId("keys").textContent = isChat()
    ? "Enter sends · Shift+Enter starts a line · Esc stops"
    : "Ctrl+Enter sends · Esc stops";
}

/** So that a reload or a link shows the same columns. */
function rememberColumns() {
  const query = new URLSearchParams(columns.map((column) => ["adapter", column.id]));
  history.replaceState(null, "", `?${query}`);
}

function addColumn(id) {
  const column = new Column(id);
  column.idField.onchange = rememberColumns;
  column.removeButton.onclick = () => {
    columns.splice(columns.indexOf(column), 1);
    column.root.remove();
    rememberColumns();
    refreshControls();
    textBox.focus();
  };
  columns.push(column);
  byId("columns").append(column.root);
  refreshControls();
  return column;
}

async function connect(key) {
  try {
    const { info, adapters } = await describeServer(key);
    Object.assign(server, { key, baseModel: info.model_id, adapters });
    byId("model").textContent = `${info.model_id} · ${info.kernels} · Graft ${info.version}`;
    byId("adapters").replaceChildren(...adapters.map((id) => new Option(id)));
    attachments.areTaken = info.max_images > 0;
    byId("unlock").hidden = byId("problem").hidden = true;
  } catch (error) {
    const needsKey = error.status === 401;
    byId("problem").textContent = needsKey ? "That is not this server's API key." : error.message;
    byId("problem").hidden = needsKey && !key;
    if (needsKey || key) {
      byId("unlock").hidden = false;
      return byId("key").select();
    }
  }
  if (columns.length === 0) {
    const linked = new URLSearchParams(location.search).getAll("adapter");
    const ids = linked.length ? linked : ["", ...server.adapters.slice(0, ADAPTERS_AT_FIRST)];
    ids.slice(0, MAX_COLUMNS).forEach((id) => addColumn(id));
  }
  textBox.focus();
}

function readQuestion() {
  const fields = composer.elements;
  const given = NUMBER_FIELDS.filter((name) => fields[name].value !== "");
  return {
    text: textBox.value,
    images: attachments.images,
    isChat: isChat(),
    system: fields.system.value,
    sampling: Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber])),
    adapterToken: fields.api_token.value.trim(),
    key: server.key,
    baseModel: server.baseModel,
  };
}

async function send() {
  if (running || (textBox.value === "" && attachments.images.length === 0)) return;
  if (columns.length === 0) return byId("key").focus();
  if (!composer.checkValidity()) {
    // A browser cannot point at a field that is folded away.
    byId("settings").open = true;
    return composer.reportValidity();
  }
  const question = readQuestion();
  if (question.isChat) [textBox.value, attachments.images] = ["", []];
  textBox.focus();
  running = new AbortController();
  byId("news").textContent = "";
  refreshControls();
  const answered = await Promise.all(columns.map((column) => column.ask(question, running.signal)));
  running = null;
  if (!answered.includes(true)) {
    textBox.value ||= question.text;
    if (attachments.images.length === 0) attachments.images = question.images;
  }
  if (document.activeElement === byId("stop")) textBox.focus();
  byId("news").textContent = "The answers have ended.";
  refreshControls();
}

function clear() {
  for (const column of columns) column.clear();
  refreshControls();
}

composer.onsubmit = (event) => {
  event.preventDefault();
  send();
};
textBox.onkeydown = (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    send();
  }
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !byId("snippet").open) running?.abort();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  connect(byId("key").value.trim());
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = clear;
byId("add").onclick = () => {
  const unused = server.adapters.find((id) => !columns.some((column) => column.id === id));
  const { idField } = addColumn(unused ?? "");
  rememberColumns();
  idField.select();
};
for (const choice of composer.elements.mode) choice.onchange = clear;

refreshControls();
connect("");
