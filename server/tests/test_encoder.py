import json

import pytest
import torch

from graft_server.errors import RefusalError
from harness.checkpoints import ENCODERS, write_adapter, write_model
from harness.driver import ALL_KERNELS, Driver, random_tokens
from harness.expected import reference_model


@pytest.mark.parametrize("labels", [(), ("O", "B-X", "I-X")])
@pytest.mark.parametrize("family", ENCODERS)
def test_a_mixed_batch_agrees_with_peft(tmp_path, family, labels):
    model = write_model(tmp_path / "model", family, labels=labels)
    task = "TOKEN_CLS" if labels else "FEATURE_EXTRACTION"
    adapter = write_adapter(
        tmp_path / "adapter", model, task_type=task, exclude_modules=["classifier"], bias="all"
    )
    inputs = [(random_tokens(128), adapter), (random_tokens(1), None), (random_tokens(19), None)]
    outputs = [
        reference_model(model, used)(input_ids=torch.tensor([tokens]))[0][0].detach()
        for tokens, used in inputs
    ]
    expected = [each.softmax(-1).flatten() if labels else each[0] for each in outputs]
    for kernels in ALL_KERNELS:
        driver = Driver(model, kernels)
        results = driver.encode([(tokens, driver.install(used) if used else 0) for tokens, used in inputs])
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)


def state_modules(model, kinds, pooling):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (model / "modules.json").write_text(json.dumps(modules))
    (model / "Pooling").mkdir()
    (model / "Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": ["max", "cls"]}, lambda states: torch.cat([states.amax(0), states[0]])),
    ],
)
def test_a_models_own_pooling_is_followed(tmp_path, pooling, pool):
    state_modules(write_model(tmp_path, "bert"), ["Transformer", "Pooling", "Normalize"], pooling)
    expected = pool(reference_model(tmp_path)(torch.tensor([random_tokens(9)]))[0][0].detach())
    (result,) = Driver(tmp_path).encode([(random_tokens(9), 0)])
    torch.testing.assert_close(result, expected / expected.norm())


def test_a_module_that_is_not_served_is_refused(tmp_path):
    state_modules(
        write_model(tmp_path, "bert"), ["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}
    )
    with pytest.raises(RefusalError, match="Dense is not served"):
        Driver(tmp_path)
