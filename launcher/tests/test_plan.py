import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft_common.errors import LaunchError
from graft_common.sizes import GIB, MIB
from graft_launcher.config.all_flags import Flags
from graft_launcher.planning.partition import head_bounds, layer_bounds
from graft_launcher.planning.plan import Profile, TokenLimits, make_plan, state_notices
from graft_launcher.processes.shards import check_agreement
from graft_proto.shard_pb2 import TASK_EMBED, Description, Plan, ShardState

SMALL = {
    "device_type": "cpu",
    "free_memory_bytes": 20 * GIB,
    "dtype": "bfloat16",
    "parameters": 135_000_000,
    "layers": 30,
    "heads": 9,
    "kv_shapes": [{"heads": 3, "head_size": 64}],
    "max_positions": 8192,
    "block_size": 16,
}
EIGHT_BILLION = {
    "device_type": "cuda",
    "free_memory_bytes": 12 * GIB,
    "parameters": 8_000_000_000,
    "layers": 32,
    "heads": 32,
    "kv_shapes": [{"heads": 8, "head_size": 128}],
}
ENCODER = {"task": TASK_EMBED, "is_encoder": True, "max_positions": 1024}
HYBRID = {
    "layers": 24,
    "heads": 8,
    "kv_shapes": [{"heads": 2, "head_size": 256}],
    "cache_groups": [{"layers": range(3, 24, 4)}],
    "state_layers": [layer for layer in range(24) if layer % 4 < 3],
    "state_bytes": 18 * MIB,
}
NO_ATTENTION = HYBRID | {"kv_shapes": [], "cache_groups": [{}], "state_layers": range(24)}
VISION = {
    "vision": {"parameters": 100 * MIB, "fixed_bytes": GIB, "bytes_per_token": 1000, "max_tokens": 4096}
}
HYBRID_BLOCK_BYTES = 2 * 6 * 2 * 256 * 2 * 16
SMALL_BLOCK_BYTES = 2 * 30 * 3 * 64 * 2 * 16


def plan(model=None, shards=1, **flags):
    return make_plan(
        Flags.from_values(**flags).for_planning(),
        [Description(**{**SMALL, **(model or {})})] * shards,
        100 * GIB,
    )


@given(kv_heads=st.integers(1, 16), group=st.integers(1, 8), data=st.data())
def test_no_rank_has_more_heads_than_it_must(kv_heads, group, data):
    heads = kv_heads * group
    shards = data.draw(st.integers(1, heads))
    bounds = head_bounds(heads, kv_heads, shards)
    sizes = [end - start for start, end in pairwise(bounds)]
    assert (bounds[0], bounds[-1], len(sizes)) == (0, heads, shards)
    assert min(sizes) >= 1
    assert max(sizes) == math.ceil(heads / shards)


def test_layers_go_by_memory_and_every_stage_has_one():
    assert layer_bounds(30, [10, 10]) == [0, 15, 30]
    assert layer_bounds(32, [80, 24, 24]) == [0, 20, 26, 32]
    assert layer_bounds(3, [1000, 1, 0]) == [0, 1, 2, 3]
    with pytest.raises(LaunchError, match="2 layers cannot fill 3 stages"):
        layer_bounds(2, [1, 1, 1])


def test_transformers_code_is_planned_for_one_shard_only():
    model = {"model_impl": "transformers"}
    with pytest.raises(LaunchError, match="takes one shard"):
        plan(model, shards=2)
    with pytest.raises(LaunchError, match="The model needs") as too_large:
        plan(model | EIGHT_BILLION)
    assert "--num-shard" not in str(too_large.value)


def across_nodes(gibibytes, **flags):
    sizes = {"layer_parameters": 218_750_000, "table_parameters": 500_000_000}
    ranks = [Description(**SMALL | EIGHT_BILLION | sizes | {"free_memory_bytes": n * GIB}) for n in gibibytes]
    return make_plan(Flags.from_values(nnodes=2, **flags).for_planning(), ranks, 100 * GIB)


def test_a_model_that_fits_no_node_is_partitioned_by_each_nodes_memory():
    pipeline = across_nodes([16, 8])
    assert (pipeline.layer_bounds, pipeline.head_bounds, pipeline.budget.node) == ([0, 22, 32], [0, 32], 1)
    assert pipeline.budget.weight_bytes == 2 * (10 * 218_750_000 + 500_000_000)
    assert pipeline.budget.kv_bytes_per_token == 2 * 10 * 8 * 128 * 2
    both = across_nodes([12, 12, 12, 12])
    assert (both.layer_bounds, both.head_bounds) == ([0, 16, 32], [0, 16, 32])
    with pytest.raises(LaunchError, match=r"on node 1 and 8\.0 GiB is free"):
        across_nodes([16, 8], pipeline_stages=1)
    with pytest.raises(LaunchError, match="--pipeline-stages 3 must divide the 4 shards"):
        across_nodes([12] * 4, pipeline_stages=3)


def test_whole_kv_groups_are_kept_only_where_that_is_as_even():
    assert head_bounds(10, 5, 3) == [0, 4, 8, 10]
    assert head_bounds(9, 3, 2) == [0, 5, 9]


@pytest.mark.parametrize(
    ("model", "flags", "limits"),
    [
        ({}, {}, (4095, 4096, 512)),
        ({"max_positions": 256}, {}, (255, 256, 512)),
        ({"device_type": "cuda"}, {}, (4095, 4096, 4096)),
        ({}, {"max_input_length": 100}, (100, 4096, 512)),
        ({}, {"max_total_tokens": 8192}, (8191, 8192, 512)),
        ({}, {"max_total_tokens": 100}, (99, 100, 512)),
        ({}, {"max_batch_prefill_tokens": 65536}, (4095, 4096, 512)),
        ({}, {"max_batch_prefill_tokens": 64, "max_step_tokens": 128}, (4095, 4096, 64)),
        (ENCODER, {}, (1024, 1024, 1024)),
        (ENCODER, {"max_input_length": 5000}, (1024, 1024, 1024)),
    ],
)
def test_token_limits(model, flags, limits):
    assert plan(model, **flags).limits == TokenLimits(*limits)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({}, {"shards": 10}, "9 attention heads.*--num-shard"),
        ({}, {"max_total_tokens": 8193}, "8192 or less"),
        ({}, {"max_input_length": 5000}, "--max-total-tokens, which is 4096"),
        ({}, {"max_batch_total_tokens": 100}, "one request of 4096"),
        (
            {"max_positions": 10**7},
            {"max_total_tokens": 10**7},
            r"lower --max-total-tokens \(about \d+ tokens fit",
        ),
        ({"step_bytes_per_token": 10**5}, {"max_step_tokens": 10**6}, "a lower --max-step-tokens"),
        ({}, {"adapter_memory": 20 * GIB}, "a lower --adapter-memory,"),
        ({}, {"adapter_host_memory": 101 * GIB}, "--adapter-host-memory .* 100.0 GiB"),
        (HYBRID, {"state_slots": 2000}, r"2,000 state slots 35.2 GiB, .*\nTry --state-slots 9\d\d or fewer"),
        (NO_ATTENTION | {"state_bytes": 20 * GIB}, {}, "in bfloat16, 1 state slot 20.0 GiB, adapters"),
        (ENCODER, {"max_step_tokens": 64}, "whole input"),
        (EIGHT_BILLION, {}, r"(?s)needs 17.6 GiB on each GPU and 12.0 GiB is free.*14.9 GiB.*--num-shard"),
    ],
)
def test_refusals_give_figures_and_flags(model, settings, message):
    with pytest.raises(LaunchError, match=message):
        plan(model, **settings)


def test_a_model_too_big_for_one_gpu_fits_on_two_unless_their_share_is_cut():
    assert plan(EIGHT_BILLION, shards=2).kv_blocks >= 4096 / 16
    with pytest.raises(LaunchError, match="--cuda-memory-fraction"):
        plan(EIGHT_BILLION, shards=2, cuda_memory_fraction=0.5)


def test_a_cpu_pool_is_capped_and_counts_each_copy_of_a_kv_head():
    assert plan().kv_blocks == 4 * GIB // SMALL_BLOCK_BYTES
    # Two ranks both hold the middle KV head.
    assert plan(shards=2).kv_blocks == 4 * GIB // (SMALL_BLOCK_BYTES * 4 // 3)


def test_one_long_sequence_lifts_the_cap():
    assert plan({"max_positions": 2**18}, max_total_tokens=2**18).kv_blocks == 2**18 // 16


def test_the_pool_can_be_set_exactly():
    assert plan(max_total_tokens=64, max_batch_total_tokens=100).kv_blocks == 7


def test_a_pool_that_does_not_fit_is_lowered_with_a_notice():
    lowered = plan(max_batch_total_tokens=10**7)
    assert lowered.budget.spare_bytes // SMALL_BLOCK_BYTES == lowered.kv_blocks
    assert f"lowered to the {16 * lowered.kv_blocks} tokens" in lowered.notices[0]


@pytest.mark.parametrize(
    ("model", "settings", "slots"),
    [
        ({}, {"state_slots": 5}, 0),
        (HYBRID, {}, 2 * GIB // (18 * MIB)),
        (HYBRID, {"shards": 2}, 2 * GIB // (18 * MIB)),
        (HYBRID, {"state_slots": 5}, 5),
        (HYBRID | {"state_bytes": 1000}, {}, 2048),
        (HYBRID | {"state_bytes": 3 * GIB}, {}, 1),
    ],
)
def test_slots_and_blocks_share_the_caches_memory(model, settings, slots):
    made = plan(model, **settings)
    assert made.state_slots == slots
    assert 4 * GIB - MIB < made.budget.cache_bytes(16 * made.kv_blocks, slots) <= 4 * GIB


def test_slots_take_what_a_small_kv_cache_leaves_and_keep_their_half_beside_a_large_one():
    small, large = (plan(HYBRID, max_batch_total_tokens=tokens) for tokens in (4096, 10**8))
    assert (small.kv_blocks, small.state_slots) == (256, (4 * GIB - 256 * HYBRID_BLOCK_BYTES) // (18 * MIB))
    assert large.state_slots == plan(HYBRID).state_slots
    assert large.kv_blocks == (large.budget.spare_bytes - large.state_slots * 18 * MIB) // HYBRID_BLOCK_BYTES


def test_slots_leave_room_for_one_long_sequence():
    made = plan(HYBRID | {"max_positions": 2**21}, max_total_tokens=1_400_000)
    assert made.kv_blocks == 1_400_000 // 16 and 1 < made.state_slots < plan(HYBRID).state_slots


def test_a_model_without_attention_gives_all_to_slots():
    made = plan(NO_ATTENTION | {"max_positions": 2**20}, max_total_tokens=2**20)
    assert (made.state_slots, made.kv_blocks) == (4 * GIB // (18 * MIB), 2**20)


def test_each_stage_pays_for_its_own_kinds_of_layer():
    layers = {"layers": 3, "state_layers": [0], "cache_groups": [{"layers": [2]}], "device_type": "cuda"}
    made = plan(HYBRID | layers, shards=3, pipeline_stages=3)
    room = 0.9 * made.budget.spare_bytes
    assert (made.state_slots, made.kv_blocks) == (room // (18 * MIB), 256 * 1024)


def test_a_profile_resizes_the_kv_cache_and_not_the_slots():
    flags, ranks = (
        Flags.from_values().for_planning(),
        [Description(**SMALL | HYBRID | {"device_type": "cuda"})],
    )
    first = make_plan(flags, ranks, 100 * GIB)
    loaded = first.budget.weight_bytes + first.state_slots * 18 * MIB
    second = make_plan(flags, ranks, 100 * GIB, Profile([loaded + GIB], first.state_slots))
    assert (second.state_slots, second.budget.working_bytes) == (first.state_slots, 2 * GIB)
    assert first.kv_blocks - second.kv_blocks == pytest.approx(0.9 * GIB / HYBRID_BLOCK_BYTES, abs=1)


def test_flags_that_need_a_state_or_its_absence_get_a_notice():
    batching = Flags.from_values(speculative_tokens=4, state_slots=3).batching
    assert [state_notices(batching, slots)[0].split()[0] for slots in (3, 0)] == [
        "--speculative-tokens",
        "--state-slots",
    ]


def test_each_rank_pays_for_a_whole_vision_tower_and_for_the_longest_image_that_fits():
    for total, image_tokens in ((2048, 2048), (8192, 4096)):
        text, images = (plan(it, shards=2, max_total_tokens=total).budget for it in (None, VISION))
        assert images.weight_bytes - text.weight_bytes == 2 * 200 * MIB
        assert images.working_bytes - text.working_bytes == 2 * (GIB + image_tokens * 1000)


def test_a_profile_of_a_step_leaves_room_for_images():
    flags, profile = Flags.from_values().for_planning(), Profile([2 * GIB], 0)
    text, images = (
        make_plan(flags, [Description(**SMALL | it | {"device_type": "cuda"})], GIB, profile).budget
        for it in ({}, VISION)
    )
    assert text.spare_bytes - images.spare_bytes == GIB + 4096 * 1000


@pytest.mark.parametrize(("settings", "notices"), [({"max_images": 0}, 0), ({"pipeline_stages": 2}, 1)])
def test_a_server_that_takes_no_images_has_no_vision_tower(settings, notices):
    planned = plan(VISION, shards=2, **settings)
    assert planned.text_only
    assert planned.budget == plan(shards=2, **settings).budget
    assert sum("serves text only" in notice for notice in planned.notices) == notices


def test_a_model_that_fits_only_without_images_says_so():
    with pytest.raises(LaunchError, match=r"--max-images 0 \(images take 1.2 GiB"):
        plan(VISION | {"free_memory_bytes": GIB})


def test_an_encoder_has_no_pool():
    assert plan(ENCODER).kv_blocks == 0


def test_cpu_ranks_share_the_adapter_memory():
    assert plan(shards=2, adapter_memory_fraction=0.2).adapter_bytes_per_rank == 2 * GIB


def test_adapter_memory_can_be_set_exactly_for_all_ranks():
    for model in ({}, {"device_type": "cuda"}):
        made = plan(model, shards=2, adapter_memory=GIB, adapter_host_memory=4 * GIB)
        assert (made.adapter_bytes_per_rank, made.host_adapter_bytes_per_rank) == (GIB // 2, 2 * GIB)


def test_only_a_gpu_keeps_adapters_on_the_host_by_default():
    assert plan().host_adapter_bytes_per_rank == 0
    assert plan({"device_type": "cuda"}, shards=2).host_adapter_bytes_per_rank == 10 * GIB


def test_float32_is_narrowed_by_default_on_a_gpu_only():
    assert plan({"dtype": "float32"}).dtype == "float32"
    assert plan({"dtype": "float32", "device_type": "cuda"}).dtype == "float16"
    assert plan({"device_type": "cuda"}, dtype="float32").dtype == "float32"


@pytest.mark.parametrize(("version", "digest"), [("0.2.0", "aaaa"), ("0.1.0", "bbbb")])
def test_ranks_that_disagree_are_both_named(version, digest):
    first = ShardState(version="0.1.0", plan_digest="aaaa", plan=Plan(dtype="float32"))
    with pytest.raises(LaunchError, match=f"shard 0 .*0.1.0.*aaaa.*shard 2 .*{version}.*{digest}"):
        check_agreement([first, first, ShardState(version=version, plan_digest=digest)])


def test_packed_weights_and_an_fp8_cache_let_a_large_model_fit():
    with pytest.raises(LaunchError, match="--quantize eetq"):
        plan(EIGHT_BILLION)
    packed = {"quantization": "awq", "packed_parameters": 7 * 10**9, "packed_bytes": 4 * 10**9}
    budget = plan(EIGHT_BILLION | packed | {"fp8_cache": True}, shards=2).budget
    assert (budget.weight_bytes, budget.kv_bytes_per_token) == (3 * 10**9, 2 * 32 * 4 * 128)
