"""Each model leans on what transformers 4 had, as the code of Qwen 1 and of Llama's copies of 2024 does."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class OldConfig(PretrainedConfig):
    model_type = "old"

    def __init__(self, bf16=False, use_dynamic_ntk=False, **kwargs):
        self.vocab_size, self.hidden_size, self.num_attention_heads, self.num_hidden_layers = 259, 32, 4, 2
        self.max_position_embeddings, self.seq_length, self.rope_theta = 512, 256, 100.0
        self.bf16, self.use_dynamic_ntk = bf16, use_dynamic_ntk
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, hidden = config.num_attention_heads, config.hidden_size
        self.norm = nn.LayerNorm(hidden)
        self.c_attn, self.c_proj = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden, bias=False)
        self.register_buffer("inv_freq", ROPE_INIT_FUNCTIONS["default"](config)[0], persistent=False)

    def project(self, x, start):
        query, key, value = self.c_attn(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        angles = torch.arange(start, start + x.shape[1], device=x.device)[:, None] * self.inv_freq

        def rotated(heads):
            a, b = heads.chunk(2, dim=-1)
            return torch.cat(
                [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1
            )

        return rotated(query), rotated(key), value

    def attend(self, query, key, value, mask):
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        return self.c_proj(attended.transpose(1, 2).flatten(2))


class OldModel(PreTrainedModel):
    config_class = OldConfig
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.h = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.bf16:
            self.h.bfloat16()
        self.post_init()

    def get_input_embeddings(self):
        return self.wte

    def chat_stream(self):
        import a_library_that_nobody_has

        return a_library_that_nobody_has


class TupleCacheLMHeadModel(OldModel):
    def forward(self, input_ids, past_key_values=None, use_cache=None, return_dict=None):
        self.get_head_mask(None, len(self.h))
        x, presents = self.wte(input_ids), []
        for block, past in zip(self.h, past_key_values or [None] * len(self.h), strict=True):
            query, key, value = block.project(x, past[0].shape[2] if past else 0)
            # It takes for granted that only single tokens follow a prompt.
            mask = None if past else torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
            if past:
                key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
            presents.append((key, value))
            x = x + block.attend(query, key, value, mask)
        return CausalLMOutputWithPast(
            logits=self.lm_head(x), past_key_values=tuple(presents) if use_cache else None
        )


class LegacyCacheForCausalLM(OldModel):
    def forward(self, input_ids, past_key_values=None, use_cache=None, return_dict=None):
        is_legacy = not isinstance(past_key_values, Cache)
        cache = DynamicCache.from_legacy_cache(past_key_values) if is_legacy else past_key_values
        x, start = self.wte(input_ids), cache.get_usable_length(input_ids.shape[1])
        mask = torch.ones(x.shape[1], start + x.shape[1], dtype=torch.bool).tril(start)
        for layer, block in enumerate(self.h):
            query, key, value = block.project(x, start)
            x = x + block.attend(query, *cache.update(key, value, layer, {}), mask)
        return CausalLMOutputWithPast(
            logits=self.lm_head(x), past_key_values=cache.to_legacy_cache() if is_legacy else cache
        )
