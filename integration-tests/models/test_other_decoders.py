"""A real server on transformers' code, in the fast way and in the slow one."""

import json

import pytest
from benchmarks.families import tiny_model

from harness.checkpoints import byte_tokenizer
from harness.expected import assert_details_agree
from harness.replies import metric, stream
from harness.server import serve, wait_until

PROMPT = "A prompt that is longer than two blocks of the cache, and than one step."
LONG = {"max_new_tokens": 60, "ignore_eos_token": True}


@pytest.mark.parametrize(("family", "is_paged"), [("dbrx", True), ("bloom", False)])
def test_adapters_agree_with_peft_and_streams_survive_a_shards_death(tmp_path, family, is_paged):
    model, adapter, cues = tiny_model.write_model(tmp_path / "model", family), tmp_path / "adapter", tmp_path
    byte_tokenizer().save_pretrained(model)
    adapted = tiny_model.write_adapter(adapter, tiny_model.load_model(model))
    flags = ["--default-adapter-source", "local", "--max-batch-prefill-tokens", 32, "--speculative-tokens", 2]
    with serve(model, *flags, env={"FAULTS": cues}) as server:
        assert server.get("/info").json()["model_impl"] == "transformers"
        assert ("each request runs alone" in server.log()) != is_paged
        reply = server.generate(PROMPT, adapter_id=str(adapter), max_new_tokens=8, decoder_input_details=True)
        assert_details_agree(adapted, reply["details"])

        body = {"model": "", "prompt": PROMPT, "max_tokens": 1}
        usages = [server.post("/v1/completions", body).json()["usage"] for _ in range(2)]
        assert (usages[1]["prompt_tokens_details"]["cached_tokens"] > 0) == is_paged

        def token_ids(events):
            return [event["token"]["id"] for event in events]

        bodies = [LONG, LONG | {"adapter_id": str(adapter)}]
        expected = [token_ids(stream(server, PROMPT, **each)) for each in bodies]
        (cues / "next").write_text(json.dumps({"fault": "SIGKILL", "after": 10}))
        cue = (cues / "next").rename(cues / "rank 0")
        streams = [stream(server, PROMPT, **each) for each in bodies]
        wait_until(lambda: not cue.exists(), "the fault")
        assert list(map(token_ids, streams)) == expected
        assert metric(server, "graft_shard_restarts") == 1
