"""The tokenizer of a model that embeds or classifies.

The reference for its ids is the pipeline that transformers builds. That may come from a vocab.txt
alone, and tokenizer_config.json may overrule what tokenizer.json says.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer, normalizers

from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.library import import_transformers, one_line
from engine_worker.checkpoints.text_differences import describe_tokenizer
from engine_worker.checkpoints.tokenizer import VOCABULARY_FILES, TextSettings
from engine_worker.checkpoints.tokenizer_files import read_tokenizer_config
from tidegate.protocol.model import TokenizerFiles

# transformers states "no limit" as an enormous number.
_NO_LIMIT = 10**9


@dataclass(frozen=True, slots=True)
class PipelineText:
    settings: TextSettings
    description: str  # the same for two tokenizers that give the model the same inputs
    gives_types: bool  # whether the model is told which text of a pair a token is from
    longest: int | None
    truncation_side: Literal["left", "right"]


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def read_pipeline_text(folder: Path, config: Any, *, lowercases: bool) -> PipelineText:
    """`config` is transformers' own for the model. Raises ConfigError."""
    # transformers would make up a tokenizer that knows only its special tokens.
    if not has_vocabulary(folder):
        raise ConfigError(f"{folder} has no tokenizer.json, nor another file with a vocabulary")
    try:
        wrapper = import_transformers().AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=False
        )
        tokenizer: Tokenizer = wrapper.backend_tokenizer
    except Exception as error:  # each tokenizer's class fails in its own way
        raise ConfigError(f"can't read the tokenizer in {folder} ({one_line(error)})") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if lowercases:
        others = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    pair = tokenizer.encode("a", "b")
    gives_types = "token_type_ids" in wrapper.model_input_names and any(pair.type_ids)
    if gives_types and (pair.type_ids != sorted(pair.type_ids) or max(pair.type_ids) > 1):
        raise ConfigError(f"the token types {pair.type_ids} of a pair of texts are not supported")

    text = tokenizer.to_str()
    stated = read_tokenizer_config(folder)
    files = TokenizerFiles(text, stated.chat_templates, stated.special_tokens)
    vocab_size = config.get_text_config().vocab_size
    longest = wrapper.model_max_length
    return PipelineText(
        settings=TextSettings(files, tokenizer, [], {}, text, vocab_size),
        description=f"{describe_tokenizer(text, vocab_size)} {pair.ids} {gives_types}",
        gives_types=gives_types,
        longest=int(longest) if longest < _NO_LIMIT else None,
        truncation_side=wrapper.truncation_side,
    )
