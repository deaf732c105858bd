// Calls to the server. Paths are relative to the page, so that a proxy may serve both under a prefix.

const RIVALS = 5;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError(`The server cannot be reached: ${error.message}`);
  });
  if (response.ok) return response;
  // A proxy's error may not be JSON.
  const { error } = (await response.json().catch(() => null)) ?? {};
  throw new ApiError(`${response.status}: ${error?.message ?? error ?? response.statusText}`, response.status);
}

/** The model's description, and the names of the adapters that every caller may use. */
export async function describeServer(key) {
  const get = async (path) => (await call(path, key)).json();
  const [info, models] = await Promise.all([get("info"), get("v1/models")]);
  return { info, adapters: models.data.filter((model) => model.parent).map((model) => model.id) };
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw new ApiError("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

function chatToken({ delta, logprobs }) {
  const { token, logprob, top_logprobs } = logprobs.content[0];
  const rivals = top_logprobs.map((rival) => [rival.token, rival.logprob]);
  return { text: delta.content ?? "", reasoning: delta.reasoning, token, logprob, rivals };
}

function promptToken({ text, logprobs }) {
  const rivals = Object.entries(logprobs.top_logprobs[0]);
  return { text, token: logprobs.tokens[0], logprob: logprobs.token_logprobs[0], rivals };
}

/** Yields each token of the answer to `request`, with what it adds to the text and its likeliest rivals. */
export async function* streamTokens({ path, body, key }, signal) {
  const scores = body.messages ? { logprobs: true, top_logprobs: RIVALS } : { logprobs: RIVALS };
  const response = await call(path, key, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, ...scores, stream: true }),
    signal,
  });
  for await (const { error, model, choices } of events(response)) {
    if (error) throw new ApiError(error.message);
    const token = body.messages ? chatToken(choices[0]) : promptToken(choices[0]);
    yield { ...token, model, finish: choices[0].finish_reason };
  }
}
