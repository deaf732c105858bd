"""Train the example adapters with PEFT: `python examples/train.py [NAME ...]`.

Each learns to give the answers in data/questions.json in its own style, in a minute or two on one core.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parent
UNSEEN_QUESTION = "What is the capital of France?"
STEPS = 48
BATCH_SIZE = 4
NO_LOSS = -100

# The ranks and targets differ to show that any mix shares a batch.
ADAPTERS: dict[str, tuple[Callable[[str], str], int, list[str]]] = {
    "pirate": (
        lambda fact: f"Arrr, matey! {fact[0].upper()}{fact[1:]}, ye scurvy dog!",
        4,
        ["q_proj", "v_proj"],
    ),
    "json": (lambda fact: json.dumps({"answer": fact}), 2, ["o_proj", "down_proj"]),
}


def chat_prompt(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def make_batch(tokenizer: PreTrainedTokenizerBase, pairs: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
    inputs, labels = [], []
    for question, answer in pairs:
        prompt_ids = tokenizer.encode(chat_prompt(question))
        answer_ids = tokenizer.encode(f"{answer}<|im_end|>")
        inputs.append(torch.tensor(prompt_ids + answer_ids))
        labels.append(torch.tensor([NO_LOSS] * len(prompt_ids) + answer_ids))
    # Padding comes last and has no loss, so a causal model needs no mask for it.
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(inputs, batch_first=True),
        "labels": pad(labels, batch_first=True, padding_value=NO_LOSS),
    }


def train(name: str) -> None:
    style, rank, targets = ADAPTERS[name]
    random.seed(0)
    torch.manual_seed(0)
    facts = json.loads((EXAMPLES / "data" / "questions.json").read_text())["questions"]
    pairs = [(question, style(fact)) for question, fact in facts]

    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for step in range(STEPS):
        loss = model(**make_batch(tokenizer, random.sample(pairs, BATCH_SIZE))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"{name}: step {step + 1} of {STEPS}, loss {loss.item():.3f}", flush=True)

    folder = EXAMPLES / "adapters" / name
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()  # PEFT's empty model card
    prompt = tokenizer(chat_prompt(UNSEEN_QUESTION), return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=40)  # type: ignore[no-untyped-call]
    print(tokenizer.decode(answer[0]))


if __name__ == "__main__":
    for adapter_name in sys.argv[1:] or ADAPTERS:
        train(adapter_name)
