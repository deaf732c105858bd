"""Small models whose folders hold their code, in the style of transformers 4."""

import json
import shutil
from pathlib import Path

import torch
from benchmarks.families.tiny_model import randomize
from safetensors.torch import save_file

from graft_server.models.transformers_impl.remote_code import restore_transformers_4
from harness.checkpoints import byte_tokenizer


def write_remote_model(folder, architecture, **settings):
    """Returns the model itself."""
    restore_transformers_4()
    from harness.remote_code import modeling_old

    torch.manual_seed(0)
    model = getattr(modeling_old, architecture)(modeling_old.OldConfig(**settings)).eval()
    model.config.tie_word_embeddings = False
    randomize(model)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    shutil.copy(Path(__file__).with_name("modeling_old.py"), folder)
    auto_map = {
        "AutoConfig": "modeling_old.OldConfig",
        "AutoModelForCausalLM": f"modeling_old.{architecture}",
    }
    stated = {"model_type": "old", "architectures": [architecture], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(stated | {"tie_word_embeddings": False} | settings))
    byte_tokenizer().save_pretrained(folder)
    return model
