"""Tiny random multimodal checkpoints with their processors, and pictures to show them."""

import functools
import io
import json
from unittest import mock

import numpy as np
import PIL.Image
import torch
from safetensors.numpy import load_file

from loadtest.harness.checkpoints import (
    VOCAB_SIZE,
    byte_tokenizer,
    edited_checkpoint,
    write_config_and_tokenizer,
)
from tests.support.families import ALTERNATING, GEMMA, VISION, load_with_transformers, tiny_model
from tests.support.images import part

# They follow the byte tokenizer's own tokens.
TOKENS = ["<image>", "<begin>", "<end>", "<video>", "<fake_token_around_image>", "<global-img>"]
TOKENS += ["<end_of_utterance>", "<audio>", "<|video|>"]
IMAGE, BEGIN, END, VIDEO = range(VOCAB_SIZE, VOCAB_SIZE + 4)
VOCABULARY = {"vocab_size": VOCAB_SIZE + len(TOKENS)}
NAMED_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<begin>",
    "eoi_token": "<end>",
    "audio_token": "<audio>",
    "boa_token": "<begin>",
    "eoa_token": "<end>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": BEGIN,
    "vision_end_token_id": END,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
}
_QWEN_3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN_SIZES = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 2048},
}
_QWEN_PLACEHOLDER = "<begin><image><end>"
_SMALL_PATCHES = VISION | {"image_size": 24, "patch_size": 4}

# By `model_type`: its config, its processor's, its image processor's, and what its template writes.
VISION_FAMILIES = {
    "qwen3_5": (
        _QWEN_IDS
        | {
            "text_config": {
                "head_dim": 16,
                "layer_types": ["linear_attention", "full_attention"],
                "linear_key_head_dim": 8,
                "linear_value_head_dim": 8,
                "linear_num_key_heads": 2,
                "linear_num_value_heads": 4,
                "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
            },
            "vision_config": _QWEN_3_TOWER,
        },
        {"processor_class": "Qwen3VLProcessor"},
        _QWEN_SIZES,
        _QWEN_PLACEHOLDER,
    ),
    "gemma3": (
        {
            "text_config": GEMMA,
            "vision_config": _SMALL_PATCHES,
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE,
        },
        {"processor_class": "Gemma3Processor", "image_seq_length": 36},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        "<begin>",
    ),
    "idefics3": (
        {
            "text_config": {"model_type": "llama"},
            "vision_config": _SMALL_PATCHES,
            "image_token_id": IMAGE,
            "pad_token_id": 0,
        },
        {"processor_class": "Idefics3Processor", "image_seq_len": 9},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        "<image>",
    ),
    "qwen3_vl": (
        _QWEN_IDS
        | {
            "text_config": {"head_dim": 16, "rope_parameters": _MROPE},
            "vision_config": _QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        },
        {"processor_class": "Qwen3VLProcessor"},
        _QWEN_SIZES,
        _QWEN_PLACEHOLDER,
    ),
    "qwen2_5_vl": (
        _QWEN_IDS
        | {
            "text_config": {"rope_parameters": _MROPE},
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
        {"processor_class": "Qwen2_5_VLProcessor"},
        _QWEN_SIZES,
        _QWEN_PLACEHOLDER,
    ),
    "gemma4": (
        {
            "text_config": ALTERNATING
            | {
                "head_dim": 16,
                "global_head_dim": 32,
                "use_bidirectional_attention": "vision",
                "vocab_size_per_layer_input": VOCABULARY["vocab_size"],
                "hidden_size_per_layer_input": 8,
            },
            "vision_config": {
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "position_embedding_size": 512,
            },
            "image_token_id": IMAGE,
        },
        {"processor_class": "Gemma4Processor"},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        "<image>",
    ),
    "llava": (
        {
            "text_config": {"model_type": "llama"},
            "vision_config": _SMALL_PATCHES | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE,
            "vision_feature_layer": -1,
        },
        {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        {"image_processor_type": "CLIPImageProcessor", "size": 24, "crop_size": 24},
        "<image>",
    ),
}


def tiny_vision_model(family, seed=0):
    config = VISION_FAMILIES[family][0]
    return tiny_model(family, seed, **config | {"text_config": config["text_config"] | VOCABULARY})


def save_vision_family(folder, family, seed=0):
    _, processor, sizes, placeholder = VISION_FAMILIES[family]
    write_config_and_tokenizer(folder, chat_template=TEMPLATE.replace("PLACEHOLDER", placeholder))
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    named = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": NAMED_TOKENS}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    tiny_vision_model(family, seed).save_pretrained(folder)
    return folder


@functools.cache
def gemma_of_two_seeds(root, text, tower):
    """The text of one tiny Gemma 3 with the tower of another, or with no tower for None."""
    folder = root / f"{text}-{tower}"
    if text == tower:
        return save_vision_family(folder, "gemma3", text)

    def edit(tensors):
        for name in [name for name in tensors if not name.startswith("language_model")]:
            del tensors[name]
        if tower is not None:
            other = gemma_of_two_seeds(root, tower, tower)
            tensors.update(load_file(other / "model.safetensors") | tensors)

    return edited_checkpoint(gemma_of_two_seeds(root, text, text), folder, edit)


def picture(seed=0, width=48, height=32):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@functools.cache
def processor_of(folder):
    from transformers import AutoProcessor, ProcessorMixin

    # Without torchvision, transformers can't load the part that is for video.
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return AutoProcessor.from_pretrained(folder, video_processor={}, feature_extractor={})


def inputs_for(folder, text, files):
    """What transformers' processor makes of a prompt that has a placeholder for each file."""
    pictures = [PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    processor = processor_of(folder)
    return processor(
        text=[text],
        images=[pictures] if pictures else None,
        add_special_tokens=False,
        padding=False,
        return_tensors="pt",
    )


def chat_inputs(folder, *parts):
    """For one turn of a user's, which has these texts and files."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}
        for each in parts
    ]
    processor = processor_of(folder)
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    return inputs_for(folder, text, [each for each in parts if isinstance(each, bytes)])


def chat_messages(*parts):
    """The same turn, as a client sends it."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else part(each) for each in parts
    ]
    return [{"role": "user", "content": content}]


@torch.inference_mode()
def greedy_reference(folder, inputs, count):
    """By transformers alone: the tokens that follow, and the logprob of each."""
    generated = load_with_transformers(folder).generate(
        **inputs,
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(generated.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()
