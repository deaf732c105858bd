// A request as code to paste. Secrets are read from the environment there, and never written into it.

// Linux takes no argument of over 128 KiB, which an image often is.
const LONGEST_ARGUMENT = 32768;

const shellQuoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

export function asCurl({ path, body: { api_token, ...body }, key }) {
  const json = JSON.stringify(body, null, 2);
  const data = api_token
    ? `'{\n  "api_token": "'"$ADAPTER_TOKEN"${shellQuoted(`",${json.slice(1)}`)}`
    : shellQuoted(json);
  const isPiped = json.length > LONGEST_ARGUMENT;
  return [
    `${isPiped ? `printf %s ${data} |\n` : ""}curl ${shellQuoted(new URL(path, location).href)}`,
    "-H 'Content-Type: application/json'",
    ...(key ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    `-d ${isPiped ? "@-" : data}`,
  ].join(" \\\n  ");
}

/** The body holds only strings, numbers, lists and objects, which JSON and Python write alike. */
export function asPython({ body: { api_token, adapter_source, ...body }, key }) {
  const literal = (value) =>
    Array.isArray(value)
      ? `[\n${value.map((message) => `        ${JSON.stringify(message)},\n`).join("")}    ]`
      : JSON.stringify(value);
  const extras = [
    ...(adapter_source ? [`"adapter_source": ${literal(adapter_source)}`] : []),
    ...(api_token ? ['"api_token": os.environ["ADAPTER_TOKEN"]'] : []),
  ];
  const [url, apiKey] = [literal(new URL("v1", location).href), key ? 'os.environ["API_KEY"]' : '"unused"'];
  return [
    ...(key || api_token ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${url}, api_key=${apiKey})`,
    `reply = client.${body.messages ? "chat." : ""}completions.create(`,
    ...Object.entries(body).map(([name, value]) => `    ${name}=${literal(value)},`),
    ...(extras.length ? [`    extra_body={${extras.join(", ")}},`] : []),
    ")",
    `print(reply.choices[0].${body.messages ? "message.content" : "text"})`,
  ].join("\n");
}

export function showSnippet(title, code) {
  const [dialog, box, copy] = ["snippet", "code", "copy"].map((id) => document.getElementById(id));
  dialog.querySelector("h2").textContent = title;
  box.value = code;
  copy.textContent = "Copy";
  copy.onclick = async () => {
    box.select();
    try {
      await navigator.clipboard.writeText(code);
      copy.textContent = "Copied";
    } catch {
      // Browsers have no clipboard API on plain HTTP, except for localhost.
      copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    }
  };
  dialog.showModal();
}
