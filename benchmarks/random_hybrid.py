"""Writes random weights in the shapes of Qwen3.5-0.8B, which cost as much to serve as trained ones."""

from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL


def main(folder: Path) -> None:
    """It gets the small model's tokenizer, for which the workloads' prompts have their lengths."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
