"""The chat templates that model makers have published, read from the installed TRL.

Each gets a tokenizer of single bytes, in which the template's tags are tokens as in the original.
"""

import re
from functools import cache
from importlib.metadata import distribution

from gateway.text.formats import DSML
from loadtest.harness.checkpoints import byte_tokenizer
from tidegate.protocol.model import TokenizerFiles

FOLDER = distribution("trl").locate_file("trl/chat_templates")
# TRL's own variants for training are left out.
PUBLISHED = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)

_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
# Qwen and GLM have tokens for these that are not special. OLMo spells `<think>` out.
_ORDINARY = re.compile(r"</?(?:think|tool_call|arg_key|arg_value|function_calls)>")
_END_TOKENS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<turn|>", "<|user|>"]
_END_TOKENS += ["<|eot|>", "<|content_model_end_sampling|>"]
_DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


@cache
def files_of(name):
    return files_for(source_of(name), spelled_out=["<think>", "</think>"] * ("olmo" in name))


def files_for(source, spelled_out=()):
    tokenizer = byte_tokenizer()
    special = {"<s>", "</s>", *_SPECIAL.findall(source)}
    if "<|channel|>" in special:
        special.add("<|constrain|>")
    ends = _END_TOKENS
    if DSML in source:
        special |= {DSML, _DEEPSEEK_END} - set(spelled_out)
        ends = [_DEEPSEEK_END]
    tokenizer.add_special_tokens(sorted(special))
    tokenizer.add_tokens(sorted(set(_ORDINARY.findall(source)) - set(spelled_out)))
    end = next((token for token in ends if token in source), "</s>")
    named = {"bos_token": "<s>", "eos_token": end}
    return TokenizerFiles(tokenizer.to_str(), {"default": source}, named)
