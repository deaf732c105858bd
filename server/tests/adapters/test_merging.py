import pytest
import torch
from peft import PeftModel

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge, read_merge
from graft_server.adapters.peft.reader import read_adapter
from harness.checkpoints import every_projection, load_model, write_adapter
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model


def serve(model, merge):
    driver = Driver(model)
    return driver.generate([Generation(random_tokens(20), driver.install(merge))])[0]


@pytest.mark.parametrize(
    ("family", "configs"),
    [
        (
            "llama",
            [{"r": 3, "use_rslora": True}, {"r": 9, "target_modules": ["q_proj", "embed_tokens", "lm_head"]}],
        ),
        ("mixtral", [every_projection("mixtral"), {"r": 2, "target_parameters": ["experts.down_proj"]}]),
    ],
)
def test_linear_is_the_weighted_sum_of_the_updates(tiny, tmp_path, family, configs):
    folders = [
        write_adapter(tmp_path / str(i), tiny(family), seed=i, **each) for i, each in enumerate(configs)
    ]
    weights = [0.7, -1.5]
    base, expected = load_model(tiny(family)).state_dict(), load_model(tiny(family))
    for folder, weight in zip(folders, weights, strict=True):
        merged = reference_model(tiny(family), folder).merge_and_unload().state_dict()
        for name, parameter in expected.named_parameters():
            parameter.data += weight * (merged[name] - base[name])
    serve(tiny(family), Merge(folders, weights)).assert_agrees(expected)


@pytest.fixture(scope="module")
def three(tiny, tmp_path_factory):
    configs = [{"lora_alpha": 3}, {}, {"target_modules": ["v_proj", "embed_tokens"]}]
    return [
        write_adapter(tmp_path_factory.mktemp("merged"), tiny("llama"), seed=i, **each)
        for i, each in enumerate(configs)
    ]


@pytest.mark.parametrize(
    ("strategy", "density", "signs"),
    [
        ("ties", 0.4, "total"),
        ("ties", 0.7, "frequency"),
        ("dare_linear", 1, "total"),
        ("dare_ties", 1, "frequency"),
    ],
)
def test_pruned_merges_follow_peft(tiny, three, strategy, density, signs):
    weights = [1.0, -0.5, 2.0]
    peft = PeftModel.from_pretrained(load_model(tiny("llama")), three[0], adapter_name="0")
    for index in (1, 2):
        peft.load_adapter(three[index], adapter_name=str(index))
    # PEFT wants one kind of target list.
    for config in peft.peft_config.values():
        config.target_modules = set(config.target_modules)
    peft.add_weighted_adapter(
        list("012"), weights, "merged", strategy, density=density, majority_sign_method=signs
    )
    peft.set_adapter("merged")
    serve(tiny("llama"), Merge(three, weights, strategy, density, signs)).assert_agrees(peft.eval())


def test_one_adapter_alone_is_weighted_and_never_pruned(tiny, three):
    serve(tiny("llama"), Merge(three[:1], [1], "ties", 0.3)).assert_agrees(
        reference_model(tiny("llama"), three[0])
    )


def test_dare_keeps_its_share_rescaled_and_is_repeatable(tiny, three):
    base = Driver(tiny("llama")).shard.base
    merge = Merge([three[1], three[0]], [0.5, 0], "dare_linear", 0.3)
    original, merged = read_adapter(three[1], base)[1].matrices, read_merge(merge, base).matrices
    before, after = (
        torch.cat([each[name].tensors["b"].flatten() for name in original]) for each in (original, merged)
    )
    assert float((after != 0).float().mean()) == pytest.approx(0.3, abs=0.03)
    torch.testing.assert_close(after[after != 0], before[after != 0] / 0.3)
    assert serve(tiny("llama"), merge).outputs == serve(tiny("llama"), merge).outputs


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"use_dora": True}, (), "Adapter 2 of the merge is more than plain LoRA"),
        ({"r": 5}, ("ties", 0.5), "equal ranks"),
        ({}, ("ties", 0), "keeps nothing"),
        ({}, ("slerp",), "strategy is one of"),
    ],
)
def test_an_undefined_merge_is_refused(tiny, three, tmp_path, config, settings, message):
    with pytest.raises(RefusalError, match=message):
        serve(
            tiny("llama"),
            Merge([three[0], write_adapter(tmp_path, tiny("llama"), **config)], [1, 1], *settings),
        )
