"""Runs a back end's recurrent kernels in chunks, beside transformers' own functions on whole sequences."""

import torch
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_chunk_gated_delta_rule

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import ScanConfig

GROUPS, HEADS, TAPS = 2, 4, 4


def assert_recurrent_kernels_agree(kernels, key_size, value_size, lengths, chunk):
    torch.manual_seed(0)
    keys, values = GROUPS * key_size, HEADS * value_size
    width, step_tokens = 2 * keys + values, chunk * len(lengths)
    sequences = [torch.randn(length, width + 2 * HEADS) for length in lengths]
    taps, bias, skip = torch.randn(TAPS, width), torch.randn(width), torch.randn(HEADS)
    rates, dt_bias = -torch.logspace(-2, 2, HEADS), torch.tensor([-7.0, 0, 1, 21])
    config = ScanConfig((0, 2, 4), key_size, value_size, tuple(rates.tolist()), tuple(dt_bias.tolist()))

    def buffer(columns, rows=step_tokens):
        return torch.full((rows, columns), torch.nan, device=kernels.device)

    x, gates, outs = buffer(width), buffer(2 * HEADS), [buffer(width), buffer(values), buffer(values)]
    states = [buffer(size, len(lengths) + 1) for size in ((TAPS - 1) * width, *[key_size * values] * 2)]
    run = kernels.sequence(
        [
            kernels.causal_conv1d(x, taps, bias, "silu", states[0], outs[0]),
            kernels.gated_delta_rule(x, gates[:, :HEADS], gates[:, HEADS:], config, states[1], outs[1]),
            kernels.mamba2_scan(x, gates[:, :HEADS], skip.tolist(), config, states[2], outs[2]),
        ]
    )
    results = [[] for _ in lengths]
    for start in range(0, max(lengths), chunk):
        batch, pieces = ForwardBatch(), {}
        for index, sequence in enumerate(sequences):
            if start < len(sequence):
                pieces[index] = sequence[start : start + chunk]
                batch.add_row([0] * len(pieces[index]), start, state_slot=len(lengths) - index)
        used = slice(len(batch.token_ids))
        x[used], gates[used] = torch.cat([*pieces.values()]).split([width, 2 * HEADS], dim=1)
        run(kernels.prepare_batch(batch))
        for index, own in zip(
            pieces, torch.cat(outs, dim=1)[used].cpu().split(batch.query_lens), strict=True
        ):
            results[index].append(own)

    assert all(state[0].isnan().all() for state in states), "a slot that no sequence has was written"
    for sequence, result in zip(sequences, results, strict=True):
        q, k, v, dt, beta = sequence[None].split([keys, keys, values, HEADS, HEADS], dim=2)
        q, k, v = q.unflatten(2, (GROUPS, -1)), k.unflatten(2, (GROUPS, -1)), v.unflatten(2, (HEADS, -1))
        decay = rates * torch.nn.functional.softplus(dt + dt_bias)
        by_head = (each.repeat_interleave(HEADS // GROUPS, dim=2) for each in (q, k))
        expected = [
            causal_conv1d_fn(sequence[None, :, :width].mT, taps.T, bias, activation="silu").mT,
            torch_chunk_gated_delta_rule(
                *by_head, v, g=decay, beta=beta.sigmoid(), chunk_size=2, use_qk_l2norm_in_kernel=True
            )[0],
            mamba2_chunk_scan(v, dt, rates, k, q, chunk_size=2, D=skip, dt_bias=dt_bias, dt_softplus=True),
        ]
        expected = torch.cat([each[0].flatten(1) for each in expected], dim=1)
        torch.testing.assert_close(torch.cat(result), expected, atol=1e-3, rtol=1e-3)
