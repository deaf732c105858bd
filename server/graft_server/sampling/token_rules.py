"""Which tokens an output's own history rules out or calls for."""

from graft_server.sampling.params import ThinkingBudget
from graft_server.sampling.position import SamplingPosition

# Reasoning opens within this many tokens of an output's start, after any white space, or not at all.
OPENING_TOKENS = 16


def banned_tokens(position: SamplingPosition) -> list[int]:
    params, tokens = position.params, position.tokens
    generated = len(tokens) - position.prompt_length
    banned = list(params.end_tokens) if generated < params.min_tokens else []
    for *start, last in params.bad_words:
        if len(start) <= generated and list(tokens[len(tokens) - len(start) :]) == start:
            banned.append(last)
    return banned


def closing_token(position: SamplingPosition, budget: ThinkingBudget) -> int | None:
    """The next token of the marker that ends reasoning which has used up its budget."""
    if len(position.tokens) - position.prompt_length < budget.tokens:
        return None
    output, size = list(position.tokens[position.prompt_length :]), len(budget.open)
    start = next((at + size for at in range(OPENING_TOKENS) if output[at : at + size] == budget.open), None)
    if start is None or len(reasoning := output[start:]) < budget.tokens:
        return None
    end = reasoning.index(budget.close[0]) if budget.close[0] in reasoning else len(reasoning)
    written = len(reasoning) - end
    return budget.close[written] if end >= budget.tokens and written < len(budget.close) else None
