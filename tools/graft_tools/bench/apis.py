"""How each kind of server is asked for a greedy stream of a fixed length, and what its events mean."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from graft_tools.bench.workloads import Request

Api: TypeAlias = Literal["lorax", "openai", "llamacpp"]


class Event(NamedTuple):
    has_token: bool
    # The server's own counts of the prompt's and the generated tokens, once it gives them.
    counts: tuple[int, int] | None


@dataclass(frozen=True)
class Target:
    url: str
    api: Api = "lorax"
    # The base model's name in OpenAI's API.
    model: str = ""
    adapter_source: str | None = None

    def call(self, request: Request) -> tuple[str, dict[str, Any]]:
        """The URL and the body."""
        url = self.url.rstrip("/")
        if self.api == "lorax":
            parameters: dict[str, Any] = {"max_new_tokens": request.new_tokens, "ignore_eos_token": True}
            named = {"adapter_id": request.adapter, "adapter_source": self.adapter_source}
            parameters |= {"details": True} | (named if request.adapter else {})
            return f"{url}/generate_stream", {"inputs": request.prompt, "parameters": parameters}
        body = {"prompt": request.prompt, "temperature": 0, "ignore_eos": True, "stream": True}
        if self.api == "llamacpp":
            # An empty list would apply every adapter that the server has loaded.
            adapters = [{"id": int(request.adapter or 0), "scale": 1 if request.adapter else 0}]
            return f"{url}/completion", body | {"n_predict": request.new_tokens, "lora": adapters}
        body |= {"model": request.adapter or self.model, "max_tokens": request.new_tokens}
        body |= {"adapter_source": self.adapter_source} if self.adapter_source else {}
        return f"{url.removesuffix('/v1')}/v1/completions", body | {"stream_options": {"include_usage": True}}

    def read(self, event: dict[str, Any]) -> Event:
        if self.api == "lorax":
            details = event.get("details")
            return Event(True, details and (details["prompt_tokens"], details["generated_tokens"]))
        if self.api == "llamacpp":
            is_last = event["stop"]
            return Event(
                not is_last, (event["tokens_evaluated"], event["tokens_predicted"]) if is_last else None
            )
        usage = event.get("usage")
        return Event(bool(event["choices"]), usage and (usage["prompt_tokens"], usage["completion_tokens"]))
