"""A LoRAX user's program: `python lorax_user.py URL ADAPTER_FOLDER` prints what it saw as JSON.

It runs under whichever `lorax` package its Python has.
"""

import asyncio
import inspect
import json
import sys

import lorax
from lorax import AsyncClient, Client

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TYPES = """MergedAdapters ResponseFormat Parameters Request BatchRequest InputToken AlternativeToken Token
    BestOfSequence Details Response StreamDetails StreamResponse DeployedModel
    EmbedResponse ClassifyResponse"""


def raised(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__


def surface():
    """Each method's keywords and defaults in order, each type's fields, and the errors."""
    methods = {
        f"{client.__name__}.{name}": [
            f"{p.name}={p.default}" for p in inspect.signature(method).parameters.values()
        ]
        for client in (Client, AsyncClient)
        for name, method in vars(client).items()
        if name == "__init__" or not name.startswith("_")
    }
    types = {name: list(getattr(lorax.types, name).model_fields) for name in TYPES.split()}
    return {
        **methods,
        **types,
        "errors": sorted(name for name in vars(lorax.errors) if name.endswith("Error")),
    }


async def use_async_client(url, adapter):
    client = AsyncClient(url)
    reply = await client.generate(PROMPT, max_new_tokens=6, **adapter)
    events = [
        event.model_dump() async for event in client.generate_stream(PROMPT, max_new_tokens=6, **adapter)
    ]
    return {"async_reply": reply.model_dump(), "async_events": events}


def use_client(url, adapter):
    client = Client(url, timeout=300)

    def generate(max_new_tokens=6, **keywords):
        return client.generate(PROMPT, max_new_tokens=max_new_tokens, **keywords).model_dump()

    sampling = {"seed": 7, "temperature": 0.8, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1}
    return {
        "reply": generate(**adapter),
        "events": [
            event.model_dump() for event in client.generate_stream(PROMPT, max_new_tokens=6, **adapter)
        ],
        "sampled": generate(**sampling, return_k_alternatives=5, decoder_input_details=True),
        "stopped": generate(20, stop_sequences=[" of"], return_full_text=True),
        "structured": generate(30, response_format={"type": "json_object", "schema": SCHEMA}),
        "losers": len(generate(best_of=2, do_sample=True)["details"]["best_of_sequences"]),
        "failures": [
            raised(lambda: generate(10**6)),
            raised(lambda: generate(adapter_id="/no/such/adapter", adapter_source="local")),
            raised(lambda: list(client.generate_stream(PROMPT, max_new_tokens=10**6))),
            raised(lambda: client.embed("A decoder makes no embeddings.")),
        ],
    }


if __name__ == "__main__":
    url, adapter = sys.argv[1], {"adapter_id": sys.argv[2], "adapter_source": "local"}
    seen = {**use_client(url, adapter), **asyncio.run(use_async_client(url, adapter))}
    print(json.dumps({"package": lorax.__file__, "surface": surface(), "seen": seen}))
