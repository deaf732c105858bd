import json
import shlex

import pytest

from graft_common.errors import LaunchError
from graft_launcher.config.checks import check_flags
from graft_launcher.config.command_line import build_command
from graft_launcher.config.sampling_defaults import sampling_defaults
from graft_launcher.config.serve_command import translate


def parse(line, **environment):
    command = build_command()
    translation = translate(shlex.split(line), command.options, environment)
    flags = command.main(translation.arguments, standalone_mode=False)
    check_flags(flags)
    return flags, translation.notices


def test_a_usual_line_becomes_grafts_flags():
    flags, notices = parse(
        """--port 9000 --adapter-root /tmp org/model --host 127.0.0.1 --dtype half --max_model_len 8K
        -tp 2 -pp 3
        --enable-lora --lora-modules a=./a '{"name": "b", "path": "org/b"}' --max-loras 4 --api-key one two
        --gpu-memory-utilization 0.8 -q fp8 --kv-cache-dtype fp8 --no-enable-prefix-caching --enforce-eager
        --speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'"""
    )
    execution, batching = flags.model.execution, flags.batching
    assert (flags.model.model_id, flags.server.hostname, flags.server.port) == (
        "org/model",
        "127.0.0.1",
        9000,
    )
    assert (execution.dtype, execution.quantize, flags.limits.max_total_tokens) == ("float16", "fp8-kv", 8192)
    assert (execution.num_shard, flags.nodes.pipeline_stages, batching.speculative_tokens) == (6, 3, 4)
    assert (flags.adapters.lora_modules, flags.server.api_key) == (["a=./a", "b=org/b"], ["one", "two"])
    assert (batching.cuda_memory_fraction, batching.prefix_caching, batching.graphs.eager) == (
        0.8,
        "false",
        True,
    )
    assert [notice.split()[0] for notice in notices] == ["--max-loras"]


def test_the_defaults_are_vllms_and_its_key_still_guards_the_server():
    flags, _ = parse("org/model", VLLM_API_KEY="secret", CUDA_VISIBLE_DEVICES="0,1")
    assert (flags.server.port, flags.server.api_key, flags.model.execution.num_shard) == (8000, ["secret"], 1)
    assert flags.limits.full_context and flags.openai.generation_config == "auto"


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("""--limit-mm-per-prompt '{"image": 4, "video": 0}'""", 4),
        ("""--limit-mm-per-prompt '{"image": {"count": 0, "width": 512}}'""", 0),
        ("""--limit-mm-per-prompt '{"video": 1}'""", 16),
        ("--language-model-only", 0),
    ],
)
def test_vllms_limit_on_images_is_kept(flags, count):
    assert parse(f"m {flags}")[0].images.max_images == count


def test_overrides_replace_the_models_own_sampling_defaults(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "eos_token_id": 2}')
    override = """m --override-generation-config '{"temperature": 0.1}'"""
    assert json.loads(sampling_defaults(parse(override)[0].openai, tmp_path)) == {
        "temperature": 0.1,
        "top_k": 20,
    }
    assert sampling_defaults(parse("m --generation-config vllm")[0].openai, tmp_path) == "{}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "needs one model"),
        ("m --ssl-keyfile k", "put a proxy"),
        ("m -dp 2", "one server for each replica"),
        ("m --max-model-len long", "number of tokens"),
        ("m --no-such-flag secret", r"--no-such-flag is not among its flags\. See"),
        ("m --lora-modules sql", "NAME=ID"),
        ("""m --limit-mm-per-prompt '{"image": "4"}'""", "must be like"),
        ("m --allowed-media-domains pictures.test", "--image-network"),
        ("m --image-network pictures.test", "not a name"),
        ("m --image-space 50MB", "five times --max-image-size"),
        ("m --kv-cache-dtype fp8", "--quantization fp8"),
        ("""m --override-generation-config '{"temprature": 1}'""", "temprature"),
        ("m --open-admin", "listen on 127.0.0.1"),
        ("m --open-admin --adapter-root /", "listen on 127.0.0.1"),
        (f"m --open-admin --host 127.0.0.1 --tenants {__file__}", "use --admin-key"),
    ],
)
def test_a_refusal_names_the_way_out(line, cause):
    with pytest.raises(LaunchError, match=cause):
        parse(line)


@pytest.mark.parametrize("flags", ["--host localhost", "--host ::1", "--adapter-root /tmp"])
def test_open_admin_is_allowed_on_loopback_or_with_a_root(flags):
    assert parse(f"m --open-admin {flags}")[0].adapters.open_admin
