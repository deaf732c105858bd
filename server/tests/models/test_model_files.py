"""Files as people's editors and clones leave them."""

import json
import shutil

import pytest
import torch
from transformers import BertTokenizer

from graft_common.errors import RefusalError
from graft_server.worker.step import NO_ADAPTER
from harness.checkpoints import byte_tokenizer, write_adapter, write_model
from harness.text_shard import TextShard

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 269060552\n"


def saved_on_windows(source, folder):
    """With a byte-order mark and CRLF in every text file."""
    shutil.copytree(source, folder)
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jinja", ".txt"):
            file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sharded"), "llama", max_shard_size="200KB")


def test_a_decoder_and_its_adapter_saved_on_windows_read_as_clean_ones(sharded, tmp_path):
    clean, shard = TextShard(sharded), TextShard(saved_on_windows(sharded, tmp_path / "model"))
    assert shard.settings == clean.settings and shard.tokenizer().to_str() == clean.tokenizer().to_str()
    byte_tokenizer().save_pretrained(write_adapter(tmp_path / "adapter", sharded))
    own = shard.settings[shard.install(saved_on_windows(tmp_path / "adapter", tmp_path / "marked"))]
    assert own.items() <= clean.settings[NO_ADAPTER].items()


def test_an_encoder_with_a_plain_vocabulary_saved_on_windows_reads_as_a_clean_one(tmp_path):
    model = write_model(tmp_path / "clean", "bert")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).unlink()
    (model / "vocab.txt").write_text("\n".join(["a", "[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "b"]))
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kinds[kind]} for kind in kinds]
    (model / "modules.json").write_text(json.dumps(modules))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    shard = TextShard(saved_on_windows(model, tmp_path / "marked"))
    assert shard.tokenizer().encode("a b").ids == BertTokenizer.from_pretrained(model).encode("a b")
    assert torch.equal(shard.embed(["a b"]), TextShard(model).embed(["a b"]))


def test_a_mark_that_was_saved_into_a_template_is_dropped(sharded, tmp_path):
    model = shutil.copytree(sharded, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    config = json.loads((model / "tokenizer_config.json").read_text()) | {"chat_template": "\ufeffHi"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert TextShard(model).settings[NO_ADAPTER]["chat_templates"] == {"default": "Hi"}


def test_an_empty_template_is_refused(sharded, tmp_path):
    (shutil.copytree(sharded, tmp_path / "model") / "chat_template.jinja").write_text("\n")
    with pytest.raises(RefusalError, match=r"chat_template\.jinja is empty"):
        TextShard(tmp_path / "model")


def test_a_git_lfs_pointer_in_place_of_any_file_is_named(sharded, tmp_path, subtests):
    clean = tmp_path / "clean"
    shutil.copytree(sharded, clean / "model")
    byte_tokenizer().save_pretrained(write_adapter(clean / "adapter", sharded))
    (clean / "adapter/README.md").unlink()
    for number, file in enumerate(sorted(clean.glob("*/*"))):
        with subtests.test(f"{file.parent.name}/{file.name}"):
            clone = shutil.copytree(clean, tmp_path / str(number))
            (clone / file.relative_to(clean)).write_text(POINTER)
            with pytest.raises(RefusalError, match=f"{file.name} is a Git LFS pointer"):
                TextShard(clone / "model").install(clone / "adapter")


def test_a_sentencepiece_model_may_be_a_pointer_only_beside_a_tokenizer_json(sharded, tmp_path):
    model = shutil.copytree(sharded, tmp_path / "model")
    (model / "tokenizer.model").write_text(POINTER)
    assert TextShard(model).tokenizer().encode("a").ids == byte_tokenizer().encode("a")
    (model / "tokenizer.json").unlink()
    with pytest.raises(RefusalError, match=r"tokenizer\.model is a Git LFS pointer"):
        TextShard(model)
