"""Train an adapter by reinforcement learning, on samples from Graft: `python examples/grpo.py [URL]`.

The server needs --open-admin. The reward is for short answers that end by themselves, and the method is GRPO:
each answer is pushed up or down by how it compares with the others to the same question.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import requests
import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.generation.async_vllm_client import AsyncVLLMClient

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10
TRAINING_QUESTIONS = 4
UNSEEN_QUESTIONS = 8
ANSWERS_PER_QUESTION = 6
MAX_TOKENS = 20
# Without it, every answer runs to the limit, so none is better than another and nothing is learned.
SYSTEM_PROMPT = "Answer briefly."


def sample(url: str, policy: str, question: str) -> dict[str, Any]:
    body = {
        "model": policy,
        "messages": [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}],
        "n": ANSWERS_PER_QUESTION,
        "max_tokens": MAX_TOKENS,
        "temperature": 1.0,
        "seed": random.getrandbits(32),
        "logprobs": True,
        "return_token_ids": True,
    }
    response = requests.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    response.raise_for_status()
    reply: dict[str, Any] = response.json()
    return reply


def rewards_of(reply: dict[str, Any]) -> torch.Tensor:
    return torch.tensor([1 - len(choice["token_ids"]) / MAX_TOKENS for choice in reply["choices"]])


def loss_of(model: Any, reply: dict[str, Any]) -> torch.Tensor:
    prompt, choices, rewards = reply["prompt_token_ids"], reply["choices"], rewards_of(reply)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    answers = padded([choice["token_ids"] for choice in choices])
    is_token = padded([[1.0] * len(choice["token_ids"]) for choice in choices])
    served = padded([[token["logprob"] for token in choice["logprobs"]["content"]] for choice in choices])
    inputs = torch.cat([torch.tensor(prompt).expand(len(choices), -1), answers[:, :-1]], dim=1)
    logits = model(input_ids=inputs, logits_to_keep=answers.shape[1]).logits
    logprobs: torch.Tensor = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    # The ratio makes up for any difference between the server's arithmetic and the trainer's.
    ratios = ((logprobs - served) * is_token).exp()
    return -(ratios * advantages[:, None] * is_token).sum() / is_token.sum()


def mean_reward(replies: list[dict[str, Any]]) -> float:
    return torch.cat(list(map(rewards_of, replies))).mean().item()


def train(url: str) -> None:
    random.seed(0)
    torch.manual_seed(0)
    PartialState()  # TRL's client logs through accelerate.
    server = AsyncVLLMClient(url)
    server.wait_for_server_ready()
    facts = json.loads((Path(__file__).parent / "data" / "questions.json").read_text())["questions"]
    questions = [question for question, _ in facts]
    # Every step asks the same ones, so that the steps' rewards can be compared.
    training, unseen = questions[:TRAINING_QUESTIONS], questions[-UNSEEN_QUESTIONS:]
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    # Only the last third of the layers, so that the backward pass is short.
    lora = LoraConfig(
        r=8, lora_alpha=32, target_modules=["o_proj", "down_proj"], layers_to_transform=list(range(20, 30))
    )
    model = get_peft_model(base, lora)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    policy = BASE_MODEL
    with tempfile.TemporaryDirectory() as folder:
        for step in range(1, STEPS + 1):
            replies = [sample(url, policy, question) for question in training]
            for reply in replies:
                loss_of(model, reply).backward()
            optimizer.step()
            optimizer.zero_grad()
            version = replies[0].get("adapter_digest", "base")[:8]
            answer = replies[-1]["choices"][0]["message"]["content"]
            print(f"Step {step}: reward {mean_reward(replies):.2f} from version {version}, as in {answer!r}")

            earlier, policy = policy, f"policy-v{step}"
            model.save_pretrained(f"{folder}/{policy}")
            server.pause()
            server.load_lora_adapter(policy, f"{folder}/{policy}")
            server.resume()
            server.unload_lora_adapter(earlier)
        before, after = (
            mean_reward([sample(url, it, each) for each in unseen]) for it in (BASE_MODEL, policy)
        )
        print(f"On unseen questions, the reward went from {before:.2f} to {after:.2f}.")
        server.unload_lora_adapter(policy)


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
