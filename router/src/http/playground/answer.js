// One answer as it streams: its tokens, their probabilities and its speed.
// Whatever comes from the server or the user enters the page as a text node, never as markup.

import { streamTokens } from "./api.js";
import { thumbnail } from "./attachments.js";
import { asCurl, asPython, showSnippet } from "./snippets.js";

const ENDINGS = { length: "cut at the token limit" };

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function shade(probability) {
  if (probability > 0.8) return "";
  if (probability > 0.5) return "likely";
  return probability > 0.2 ? "unsure" : "unlikely";
}

function rivalRows({ token, logprob, rivals }) {
  // A partial character has no text of its own, so the chosen token is known by its score.
  const at = rivals.findIndex(([text, score]) => text === token && score === logprob);
  const chosen = rivals[at] ?? rivals.find(([, score]) => score === logprob) ?? [token, logprob];
  const all = rivals.includes(chosen) ? rivals : [...rivals, chosen];
  return all.toSorted((a, b) => b[1] - a[1]).map((rival) => {
    const probability = Math.exp(rival[1]);
    const row = element("div", "", rival === chosen ? "chosen" : "");
    const bar = Object.assign(element("progress", ""), { value: probability, ariaHidden: true });
    row.append(element("code", JSON.stringify(rival[0])), bar, element("span", `${(100 * probability).toFixed(1)}%`));
    return row;
  });
}

export class Answer {
  root = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  text = "";
  #output = this.root.querySelector(".output");
  #tokens = new Map();
  #times = [];
  #request;
  #rivalsPanel;

  constructor(request, { text, images }, rivalsPanel) {
    this.#request = request;
    this.#rivalsPanel = rivalsPanel;
    const shown = this.root.querySelector(".shown");
    shown.append(...images.map(thumbnail));
    shown.hidden = images.length === 0;
    if (request.body.messages && text) {
      this.root.querySelector(".asked").textContent = text;
    } else {
      this.root.querySelector(".asked").remove();
      this.#output.append(element("span", text, "prompt"));
    }
    this.root.querySelector(".curl").onclick = () => showSnippet("This request with curl", asCurl(request));
    this.root.querySelector(".python").onclick = () => showSnippet("This request in Python", asPython(request));
    this.#output.onpointerover = (event) => this.#pick(event.target);
    this.#output.onkeydown = (event) => this.#step(event);
  }

  /** Resolves when the answer has ended, failed or been stopped. `grow` makes each change to its size. */
  async stream(signal, baseModel, grow) {
    const notes = [];
    this.#times = [performance.now()];
    this.root.ariaBusy = true;
    this.#showSpeed(["waiting…"]);
    try {
      for await (const token of streamTokens(this.#request, signal)) {
        if (token.finish in ENDINGS) notes.push(ENDINGS[token.finish]);
        // The server may have a default adapter.
        if (token.finish && ![this.#request.body.model, baseModel].includes(token.model)) {
          notes.push(`answered by ${token.model}`);
        }
        grow(() => this.#add(token));
      }
    } catch (error) {
      if (signal.aborted) notes.push("stopped");
      else grow(() => Object.assign(this.root.querySelector(".error"), { textContent: error.message, hidden: false }));
    }
    grow(() => this.#showSpeed(notes));
    this.root.ariaBusy = false;
  }

  #add(token) {
    this.#times.push(performance.now());
    this.text += token.text;
    const shown = (token.reasoning ?? "") + token.text;
    if (shown) {
      const span = element("span", shown, `token ${shade(Math.exp(token.logprob))}`);
      span.classList.toggle("reasoning", Boolean(token.reasoning));
      this.#tokens.set(span, token);
      this.#output.append(span);
    }
    this.#showSpeed([]);
  }

  #showSpeed(notes) {
    const [sent, first, last, count] = [this.#times[0], this.#times[1], this.#times.at(-1), this.#times.length - 1];
    const figures = [
      count > 0 && `${count} ${count === 1 ? "token" : "tokens"}`,
      count > 0 && `first in ${Math.round(first - sent)} ms`,
      last > first && `${Math.round((1000 * (count - 1)) / (last - first))} tokens/s`,
    ];
    this.root.querySelector(".speed").textContent = [...figures.filter(Boolean), ...notes].join(" · ");
  }

  #pick(span) {
    if (!this.#tokens.has(span)) return;
    this.root.parentElement.querySelector(".picked")?.classList.remove("picked");
    span.classList.add("picked");
    this.#rivalsPanel.replaceChildren(...rivalRows(this.#tokens.get(span)));
  }

  #step(event) {
    const spans = [...this.#tokens.keys()];
    const at = spans.findIndex((span) => span.classList.contains("picked"));
    const next = { ArrowRight: at + 1, ArrowLeft: Math.max(at - 1, 0), Home: 0, End: spans.length - 1 }[event.key];
    if (!spans[next] || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#pick(spans[next]);
    spans[next].scrollIntoView({ block: "nearest" });
  }
}
