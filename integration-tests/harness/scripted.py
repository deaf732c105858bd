"""A real server whose model writes what a test tells it to, as far as its grammar allows."""

import contextlib
import importlib.util
import json
import shutil
from pathlib import Path

from harness.checkpoints import byte_tokenizer, write_adapter, write_model
from harness.replies import events
from harness.request_logger import request_logger
from harness.server import serve

# Each is a special token here. A script may also spell it out, as models do that lack the token.
MARKERS = """<think> </think> [THINK] [/THINK] <tool_call> </tool_call> [TOOL_CALLS] [ARGS] <|tool_call|>
    <arg_key> </arg_key> <arg_value> </arg_value> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
    <|tool_call_start|> <|tool_call_end|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|eom|>
    <|python_tag|> <|message_model|> <|end_message|> <|content_text|> <|content_thinking|>"""


def published_templates():
    """Those that TRL has collected, by name, without its own variants for training."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    files = sorted(file for file in folder.glob("*.jinja") if "training" not in file.stem)
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


class ScriptedServer:
    def __init__(self, server, folder, tokenizer, records):
        self.server, self.tokenizer = server, tokenizer
        self._folder, self._records, self._adapters = folder, records, {}

    def will_write(self, text, spelled=False):
        tokenizer = byte_tokenizer() if spelled else self.tokenizer
        tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        (self._folder / "script").write_text(json.dumps(tokens))

    def adapter(self, template):
        """One that brings this chat template."""
        if template not in self._adapters:
            folder = shutil.copytree(self._folder / "adapter", self._folder / f"adapter{len(self._adapters)}")
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
            self._adapters[template] = str(folder)
        return self._adapters[template]

    def post(self, template, messages, **fields):
        body = {"model": self.adapter(template), "messages": messages, "temperature": 0, "max_tokens": 700}
        return self.server.post("/v1/chat/completions", body | fields, stream=fields.get("stream", False))

    def prompt(self, template, messages, **fields):
        """What the model is given, or the error."""
        response = self.post(template, messages, **{"max_tokens": 1} | fields)
        return self._records.get(timeout=60)["input"] if response.ok else response.json()["error"]

    def last_prompt(self):
        """Of a request that was sent in another way."""
        return self._records.get(timeout=60)["input"]

    def reply(self, template, messages, **fields):
        """The reasoning, the content and the calls."""
        response = self.post(template, messages, **fields)
        assert response.ok, response.text
        self._records.get(timeout=60)
        (choice,) = response.json()["choices"]
        message, calls = choice["message"], choice["message"].get("tool_calls", [])
        assert choice["finish_reason"] == ("tool_calls" if calls else "stop"), choice
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        return message.get("reasoning"), message["content"], calls

    def generate(self, prompt, **parameters):
        reply = self.server.generate(prompt, **parameters)
        self._records.get(timeout=60)
        return reply

    def deltas(self, template, messages, **fields):
        *chunks, _ = events(self.post(template, messages, stream=True, **fields))
        self._records.get(timeout=60)
        return [chunk["choices"][0]["delta"] for chunk in chunks]


@contextlib.contextmanager
def scripted_server(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": MARKERS.split()})
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 8192}
    model = write_model(folder / "model", "llama", **sizes)
    tokenizer.save_pretrained(model)
    write_adapter(folder / "adapter", model)
    (folder / "script").write_text(json.dumps([tokenizer.eos_token_id]))
    flags = ["--default-adapter-source", "local", "--max-total-tokens", 8192, "--max-input-length", 7000]
    with (
        request_logger() as (url, records),
        serve(model, *flags, env={"REQUEST_LOGGER_URL": url, "FAULTS": folder}) as server,
    ):
        yield ScriptedServer(server, folder, tokenizer, records)
