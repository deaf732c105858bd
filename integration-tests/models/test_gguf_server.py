"""A quantized GGUF file through the launcher, two shards and the router."""

from harness.checkpoints import write_adapter
from harness.expected import assert_details_agree, reference_model
from harness.gguf_files import rewrite, write_original
from harness.server import serve


def test_a_file_serves_an_adapter_and_a_chat_on_two_shards(tmp_path):
    original, file = write_original(tmp_path / "original", "llama"), tmp_path / "tiny.gguf"
    adapter = write_adapter(tmp_path / "adapter", original, spread=0.2)
    rewrite(file, types={"": "Q8_0"}, metadata={"general.file_type": 7})
    with serve(file, "--num-shard", "2") as server:
        assert server.get("/info").json()["model_id"] == str(file)
        assert "GGUF Q8_0" in server.log()
        options = {"adapter_id": str(adapter), "adapter_source": "local", "decoder_input_details": True}
        reply = server.generate("The weights of the model", max_new_tokens=2, details=True, **options)
        assert_details_agree(reference_model(original, adapter), reply["details"], tolerance=0.25)
        messages = [{"role": "user", "content": "Hello"}]
        chat = server.post("/v1/chat/completions", {"model": "", "messages": messages, "max_tokens": 2})
        assert chat.json()["usage"]["completion_tokens"] == 2
