// The base model or one adapter, with its own side of the conversation.

import { Answer } from "./answer.js";

/** As the server guesses it for a name that the operator gives. */
function guessSource(id) {
  if (/^[/.]/.test(id)) return "local";
  return id.startsWith("s3://") ? "s3" : "";
}

export class Column {
  root = document.getElementById("column").content.firstElementChild.cloneNode(true);
  idField = this.root.querySelector(".adapter");
  removeButton = this.root.querySelector(".remove");
  #turns = this.root.querySelector(".turns");
  #rivals = this.root.querySelector(".rivals");
  #history = [];

  constructor(id) {
    this.idField.value = id;
  }

  get id() {
    return this.idField.value.trim();
  }

  clear() {
    this.#history = [];
    this.#turns.replaceChildren();
    this.#rivals.replaceChildren();
  }

  /** Resolves to whether any text came. */
  async ask({ text, images, isChat, system, sampling, adapterToken, key, baseModel }, signal) {
    if (!isChat) this.clear();
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const turn = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
    const prompt = images.map(({ url }) => `![](${url})`).join("") + text;
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...this.#history, turn];
    const source = this.root.querySelector(".source").value || guessSource(this.id);
    const body = {
      model: this.id,
      ...(isChat ? { messages } : { prompt }),
      ...sampling,
      ...(this.id && source && { adapter_source: source }),
      ...(this.id && adapterToken && { api_token: adapterToken }),
    };
    const path = isChat ? "v1/chat/completions" : "v1/completions";
    const answer = new Answer({ path, body, key }, { text, images }, this.#rivals);
    this.#turns.append(answer.root);
    this.#turns.scrollTop = this.#turns.scrollHeight;
    await answer.stream(signal, baseModel, (change) => this.#keepingToTheEnd(change));
    // Templates want turns to alternate, so a question that got no answer is left out.
    if (isChat && answer.text) this.#history.push(turn, { role: "assistant", content: answer.text });
    return answer.text !== "";
  }

  /** Follows the answer, unless the reader has scrolled away from it. */
  #keepingToTheEnd(change) {
    const turns = this.#turns;
    const wasAtTheEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 8;
    change();
    if (wasAtTheEnd) turns.scrollTop = turns.scrollHeight;
  }
}
