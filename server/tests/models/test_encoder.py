import pytest
import torch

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
