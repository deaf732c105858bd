"""Adapters with heads other than the LM head, and what PEFT computes with them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from harness.checkpoints import load_model, save_trained

KINDS = {
    "classify": ("SEQ_CLS", AutoModelForSequenceClassification),
    "token_classify": ("TOKEN_CLS", AutoModelForTokenClassification),
    "embed": ("FEATURE_EXTRACTION", AutoModel),
}


@dataclass
class TaskAdapter:
    folder: Path
    task: str
    # As PEFT loads it again from the folder.
    reference: PeftModel

    @torch.no_grad()
    def expected(self, tokens, **inputs):
        """The logits, or the hidden state of every token."""
        return self.reference(input_ids=torch.tensor([tokens]), **inputs)[0][0]


def write_task_adapter(folder, model, task, num_labels=2, vocab_size=None, **lora_config):
    task_type, kind = KINDS[task]

    def base(seed):
        # A head that the file leaves out would then differ between the two.
        torch.manual_seed(seed)
        return load_model(model, vocab_size, kind, num_labels=num_labels, ignore_mismatched_sizes=True)

    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": task_type}
    # PEFT saves these whole, and fails if they are targets too.
    defaults["exclude_modules"] = r"score|(pre_)?classifier.*"
    save_trained(folder, get_peft_model(base(num_labels), LoraConfig(**defaults | lora_config)))
    return TaskAdapter(folder, task, PeftModel.from_pretrained(base(0), folder).eval())


class MedusaHeads(torch.nn.ModuleList):
    """As the paper defines them, under the names that LoRAX reads."""

    def __init__(self, lm_head, version, heads=3, layers=1):
        torch.manual_seed(version)
        width, own = lm_head.in_features, [lm_head.out_features] * (version == 1)
        super().__init__(
            torch.nn.Sequential(
                *(ResidualBlock(width) for _ in range(layers)),
                *(torch.nn.Linear(width, size, bias=False) for size in own),
            )
            for _ in range(heads)
        )
        self.config = {"medusa_num_heads": heads, "medusa_num_layers": layers, "version": version}
        self._output = (lambda x: x) if own else (lambda x: x @ lm_head.weight.detach().T)

    def forward(self, states):
        """[heads, tokens, vocabulary]"""
        return torch.stack([self._output(head(states)) for head in self])

    def learn(self, states, tokens):
        """By heart. `states` are those of `tokens`."""
        optimizer = torch.optim.Adam(self.parameters(), lr=0.03)
        for _ in range(40):
            optimizer.zero_grad()
            for ahead, logits in enumerate(self(states), 2):
                loss = torch.nn.functional.cross_entropy(logits[:-ahead], torch.tensor(tokens[ahead:]))
                loss.backward(retain_graph=True)
            optimizer.step()
        return self

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.state_dict(), folder / "medusa_lm_head.safetensors")
        return folder


class ResidualBlock(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return x + torch.nn.functional.silu(self.linear(x))


@torch.no_grad()
def last_hidden_states(reference, tokens):
    return reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0]
