"""A model's own tokenizer around tiktoken is exported as one that the router can run."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from graft_common.errors import RefusalError
from graft_server.text.export import export_tokenizer
from graft_server.text.options import ExportOptions
from graft_server.text.tokenizer_cache import TokenizerCache
from harness.remote_code import tokenization_old

OPTIONS = ExportOptions(generates=True, vocab_size=259, max_positions=512)
SETTINGS = {
    "auto_map": {"AutoTokenizer": ["tokenization_old.OldTokenizer", None]},
    "tokenizer_class": "OldTokenizer",
}


def write_tokenizer(folder, **settings):
    folder.mkdir()
    shutil.copy(Path(tokenization_old.__file__), folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "old", "eos_token_id": 257}))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | settings))
    return folder


def test_it_tokenizes_as_its_code_does_also_for_an_adapter_that_saved_it(tmp_path):
    model, exported = write_tokenizer(tmp_path / "model"), tmp_path / "exported"
    export_tokenizer(model, exported, OPTIONS, trust_remote_code=True)
    text = "abe\u0301<|im_end|>"
    assert Tokenizer.from_file(str(exported / "tokenizer.json")).encode(text).ids == [256, 0xC3, 0xA9, 258]

    adapter = write_tokenizer(tmp_path / "adapter", eos_token="<|im_end|>")
    (adapter / "tokenization_old.py").write_text("raise SystemExit")
    own = TokenizerCache(model, exported, OPTIONS).get(adapter, OPTIONS)
    assert own.settings["special_tokens"]["eos_token"] == "<|im_end|>"
    assert Tokenizer.from_file(str(own.file)).encode(text).ids == [256, 0xC3, 0xA9, 258]


def test_one_that_does_more_is_refused(tmp_path):
    model = write_tokenizer(tmp_path / "model", lower_case=True)
    with pytest.raises(RefusalError, match="does more than its tiktoken encoding"):
        export_tokenizer(model, tmp_path / "exported", OPTIONS, trust_remote_code=True)
