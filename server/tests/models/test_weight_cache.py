"""A second start reads what the first quantized, and nothing that happens to the cache changes a result."""

import os

import pytest
from safetensors.torch import load_file, save_file

from graft_server.weights.quantization.integer import IntegerRounding
from graft_server.weights.weight_cache import WeightCacheSettings
from harness.checkpoints import write_model
from harness.driver import Driver, Generation, random_tokens

# The embedding, the head and the MLP's three.
LARGE_MATRICES = 5


@pytest.fixture
def model(tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 250, "num_hidden_layers": 1, "head_dim": 8}
    return write_model(tmp_path / "model", "llama", **sizes)


def outputs(model, folder=None, max_bytes=2**30, quantize="q4"):
    driver = Driver(model, quantize=quantize, weight_cache=folder and WeightCacheSettings(folder, max_bytes))
    return driver.generate([Generation(random_tokens(9))], new_tokens=1)[0].outputs


def test_a_second_start_quantizes_only_what_is_small(model, tmp_path, monkeypatch):
    expected, sizes, shard = outputs(model, tmp_path / "cache"), [], IntegerRounding.shard
    assert len([*(tmp_path / "cache").iterdir()]) == LARGE_MATRICES

    def noted(self, matrix, *cut):
        sizes.append(matrix.numel())
        return shard(self, matrix, *cut)

    monkeypatch.setattr(IntegerRounding, "shard", noted)
    assert outputs(model, tmp_path / "cache") == expected
    assert max(sizes) < 2**16


def test_other_weights_and_other_methods_do_not_meet_it(model, tmp_path):
    before = outputs(model, tmp_path / "cache")
    for quantize in ("q8", "hqq-4bit", "hqq-4bit"):
        assert outputs(model, tmp_path / "cache", quantize=quantize) == outputs(model, quantize=quantize)
    file = model / "model.safetensors"
    stamps, tensors = file.stat(), load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight"][:100] *= -1
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))
    assert outputs(model, tmp_path / "cache") == outputs(model) != before


def test_damaged_files_are_made_again(model, tmp_path):
    expected = outputs(model, tmp_path / "cache")
    zeroed, cut, gone, *_ = (tmp_path / "cache").iterdir()
    whole = zeroed.read_bytes()
    zeroed.write_bytes(whole[:-9000] + bytes(9000))
    cut.write_bytes(cut.read_bytes()[:-1])
    gone.unlink()
    assert outputs(model, tmp_path / "cache") == expected
    assert zeroed.read_bytes()[-9000:] == whole[-9000:] and gone.exists()


def test_it_keeps_within_its_size_and_leaves_other_files_alone(model, tmp_path):
    folder = tmp_path / "cache"
    outputs(model, folder, quantize="q8")
    (folder / "notes").write_bytes(bytes(10**6))
    assert outputs(model, folder, max_bytes=200_000) == outputs(model)
    assert 0 < sum(file.stat().st_size for file in folder.iterdir()) - 10**6 <= 200_000


def test_a_folder_that_cannot_be_written_costs_only_a_warning(model, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert outputs(model, tmp_path / "file" / "cache") == outputs(model)
    assert caplog.text.count("--weight-cache") == 1
