"""Tiny random models that take images, and what transformers and PEFT compute with them."""

import json
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.image_utils import load_image

from graft_server.multimodal.processor import load_processor
from harness.checkpoints import COMMON, GEMMA3, LLAMA3_ROPE, byte_tokenizer, save_random
from harness.expected import reference_model
from harness.recent_families import DECODER, GEMMA, HEADS, QWEN, QWEN_MOE

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
# The first of each family's special tokens is the image's.
IMAGE_TOKEN_ID = COMMON["vocab_size"]
VOCAB_SIZE = IMAGE_TOKEN_ID + 24
TOWER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "initializer_range": 0.15,
}
QWEN_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": COMMON["hidden_size"],
    "initializer_range": 0.15,
}
IDEFICS = {
    "config": {"text_config": DECODER, "vision_config": TOWER | {"image_size": 16}, "scale_factor": 2},
    "tokens": {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    },
    "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    "image_processor": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    },
}
QWEN_IMAGES = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    },
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "image_processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 2000},
    },
}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 25}
GEMMA4_IMAGES = {
    "tokens": {name: f"<{name}>" for name in ("image_token", "boi_token", "eoi_token")}
    | {name: f"<{name}>" for name in ("audio_token", "boa_token", "eoa_token")},
    "processor": {"processor_class": "Gemma4Processor"},
    "image_processor": {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "max_soft_tokens": 70,
    },
}
GEMMA4_TEXT = GEMMA | {
    "sliding_window": 71,
    "use_bidirectional_attention": "vision",
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
PINPOINTS = {"image_grid_pinpoints": [[12, 24], [24, 12], [24, 24]]}
VISION_FAMILIES = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "llava_next": {
        "config": PINPOINTS
        | {
            "text_config": DECODER | {"model_type": "mistral", "sliding_window": 21},
            "vision_config": TOWER | {"image_size": 12, "num_hidden_layers": 3},
        },
        "tokens": {"image_token": "<image>"},
        "processor": {
            "processor_class": "LlavaNextProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "image_processor": PINPOINTS
        | {
            "image_processor_type": "LlavaNextImageProcessor",
            "size": {"shortest_edge": 12},
            "crop_size": {"height": 12, "width": 12},
        },
    },
    "qwen2_5_vl": QWEN_IMAGES
    | {
        "config": {
            "text_config": DECODER
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 3]}},
            "vision_config": QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
            "tie_word_embeddings": True,
        },
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
    },
    "qwen3_vl": QWEN_IMAGES
    | {
        "config": {
            "text_config": HEADS
            | {
                "num_hidden_layers": 3,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 3, 2]},
            },
            "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        }
    },
    "qwen3_5": QWEN_IMAGES | {"config": {"text_config": QWEN, "vision_config": QWEN3_TOWER}},
    "qwen3_5_moe": QWEN_IMAGES | {"config": {"text_config": QWEN_MOE, "vision_config": QWEN3_TOWER}},
    "gemma3": {
        "config": {
            "text_config": GEMMA3,
            "vision_config": TOWER | {"image_size": 32},
            "mm_tokens_per_image": 16,
        },
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "placeholder": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "image_processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        },
    },
    "gemma4": GEMMA4_IMAGES
    | {
        "config": {
            "text_config": GEMMA4_TEXT | {"hidden_size_per_layer_input": 13},
            "vision_config": TOWER
            | {
                "num_key_value_heads": 1,
                "head_dim": 12,
                "pooling_kernel_size": 2,
                "position_embedding_size": 64,
                "use_clipped_linears": True,
                "standardize": True,
            },
        }
    },
    "gemma4_unified": GEMMA4_IMAGES
    | {
        "config": {
            "text_config": GEMMA4_TEXT,
            "vision_config": {
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "mm_embed_dim": 24,
                "output_proj_dims": 24,
                "mm_posemb_size": 70,
            },
        },
        "processor": {"processor_class": "Gemma4UnifiedProcessor"},
        "image_processor": GEMMA4_IMAGES["image_processor"]
        | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
    },
    "mllama": {
        "config": {
            "text_config": DECODER
            | {
                "vocab_size": IMAGE_TOKEN_ID,
                "num_hidden_layers": 4,
                "cross_attention_layers": [1, 3],
                "rope_parameters": LLAMA3_ROPE,
            },
            "vision_config": TOWER
            | {
                "image_size": 8,
                "num_global_layers": 1,
                "intermediate_layers_indices": [0],
                "vision_output_dim": 48,
            },
        },
        "tokens": {"image_token": "<|image|>"},
        "processor": {"processor_class": "MllamaProcessor"},
        "image_processor": {
            "image_processor_type": "MllamaImageProcessor",
            "size": {"height": 8, "width": 8},
        },
    },
}
# Its image processor has no form for Pillow.
if not find_spec("torchvision"):
    del VISION_FAMILIES["gemma4_unified"]


def placeholder(family):
    return VISION_FAMILIES[family].get("placeholder", VISION_FAMILIES[family]["tokens"]["image_token"])


def write_vision_model(folder, family):
    torch.manual_seed(0)
    own = VISION_FAMILIES[family]
    text = COMMON | {"vocab_size": VOCAB_SIZE} | own["config"]["text_config"]
    stated = json.loads(json.dumps(own["config"] | {"text_config": text}))
    config = AutoConfig.for_model(family, image_token_id=IMAGE_TOKEN_ID, initializer_range=0.15, **stated)
    model = AutoModelForImageTextToText.from_config(config)
    # These start as zeros, ones or no limit, which would hide them or all that comes before.
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate", "projection_weight", "embedding_table", "std_scale", "pos_embedding")):
            tensor += 0.5 * torch.randn_like(tensor)
        if name.endswith(("put_min", "put_max")):
            tensor.clamp_(-2, 2)
    # The reference would take a generated image token for a part of an image.
    model.lm_head.weight.data[IMAGE_TOKEN_ID:] *= 0.05
    save_random(folder, model)

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(own["tokens"].values())})
    tokenizer.chat_template = CHAT_TEMPLATE.replace("PLACEHOLDER", placeholder(family))
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | own["tokens"]
    for name, content in (
        ("tokenizer_config.json", settings),
        ("processor_config.json", own["processor"]),
        ("preprocessor_config.json", own["image_processor"]),
    ):
        (folder / name).write_text(json.dumps(content))
    return folder


def picture(width, height, seed=0):
    """Blotches of colour, which resizing does not average into grey."""
    blotches = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BILINEAR)


def processor_of(model):
    """AutoProcessor would need torchvision for the families that also take videos."""
    return load_processor(model, json.loads((model / "processor_config.json").read_text())["processor_class"])


def with_images(reference, processor, text, images, add_special_tokens=True):
    """The prompt's ids, and a reference for it and whatever follows it."""
    inputs = processor(
        text=[text],
        images=[list(map(load_image, images))],
        add_special_tokens=add_special_tokens,
        return_tensors="pt",
    )
    prompt = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]

    def run(tokens):
        added, longer = tokens.shape[1] - len(prompt), dict(inputs)
        for name in longer.keys() & {"token_type_ids", "mm_token_type_ids"}:
            longer[name] = torch.nn.functional.pad(longer[name], (0, added))
        if (mask := longer.get("cross_attention_mask")) is not None:
            longer["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * added], dim=1)
        return reference(input_ids=tokens, use_cache=False, **longer)

    return prompt, run


def vision_reference(model, adapter, text, images, add_special_tokens=True):
    return with_images(reference_model(model, adapter), processor_of(model), text, images, add_special_tokens)
