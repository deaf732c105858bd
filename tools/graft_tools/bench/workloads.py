"""What a load asks for, and when."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

Spread: TypeAlias = Literal["uniform", "zipf"]

# After a space, each is one token in every usual vocabulary.
WORDS = (
    "about after again air all also back been before between both call can city come could day does down "
    "each end even find first form from give good great hand have help here high home house just keep "
    "know large last life light line little long look made make many more most much name need new next "
    "night number old only open other over own part people place point right same small some still such "
    "take tell than that them then there these thing think this time under very want water way well were "
    "what when where which while will with word work world would year"
)


@dataclass(frozen=True)
class Workload:
    requests: int
    clients: int
    adapters: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Of one request: what it writes, or what it reads if it writes only one."""
        return self.prompt_tokens if self.new_tokens == 1 else self.new_tokens


WORKLOADS = {
    "mixed": Workload(requests=32, clients=16, adapters=32, prompt_tokens=128, new_tokens=64),
    "base": Workload(requests=32, clients=16, adapters=0, prompt_tokens=128, new_tokens=64),
    "single": Workload(requests=2, clients=1, adapters=1, prompt_tokens=32, new_tokens=128),
    "prefill": Workload(requests=4, clients=1, adapters=4, prompt_tokens=1024, new_tokens=1),
}


@dataclass(frozen=True)
class Request:
    prompt: str
    new_tokens: int
    adapter: str | None
    # Seconds after the start, or None for as soon as a client is free.
    arrival: float | None = None


def new_prompt(tokens: int) -> str:
    """Never the same twice, whatever the seed, so that no prefix cache helps."""
    return "".join(f" {word}" for word in random.choices(WORDS.split(), k=tokens))


def plan_requests(
    workload: Workload, adapters: Sequence[str], spread: Spread = "uniform", rate: float = 0, seed: int = 0
) -> list[Request]:
    """With a rate, they arrive at random, as independent callers do."""
    generator, count = random.Random(seed), workload.requests
    named: Sequence[str | None] = adapters[: workload.adapters] or [None]
    if spread == "zipf":
        asked = generator.choices(named, [1 / place for place in range(1, len(named) + 1)], k=count)
    else:
        asked = [named[index % len(named)] for index in range(count)]
    arrivals = accumulate(generator.expovariate(rate) for _ in asked) if rate else [None] * count
    return [
        Request(new_prompt(workload.prompt_tokens), workload.new_tokens, adapter, arrival)
        for adapter, arrival in zip(asked, arrivals, strict=True)
    ]
