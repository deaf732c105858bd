"""What OpenAI's and Anthropic's routes assume and report."""

from dataclasses import dataclass
from typing import Annotated, Literal

from graft_launcher.config.flags.declaration import Section, Switch

openai = Section.OPENAI.flag


@dataclass(frozen=True, repr=False)
class OpenAiFlags:
    served_model_name: Annotated[
        list[str] | None, openai("A name for the base model. Replies and /v1/models have the first.")
    ] = None
    generation_config: Annotated[
        Literal["lorax", "vllm", "auto"],
        openai(
            "The defaults for sampling. With vllm, completions sample and have 16 tokens. With auto, the "
            "model's generation_config.json applies too."
        ),
    ] = "lorax"
    override_generation_config: Annotated[
        str | None, openai('JSON that replaces those defaults, such as {"temperature": 0.6}.')
    ] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        openai("Whether generated tokens' logprobs are from before or after penalties and filters."),
    ] = "raw_logprobs"
    max_logprobs: Annotated[
        int, openai("The most top logprobs that a request may ask for.", min=0, max=1024)
    ] = 20
    exclude_tools_when_tool_choice_none: Annotated[
        Switch, openai("Whether a chat with a tool_choice of none hides its tools from the model.")
    ] = "true"
