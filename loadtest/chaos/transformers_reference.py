"""The reference for the torch engine: each token's logprob, as transformers computes it.

A logprob depends on the weights and on the KV of the tokens before it. A commit has that KV
computed again, unless it was asked to keep it. Kept KV lasts until a move, a preemption or a pause.
A client can't see those happen, so each possible KV is followed as a candidate, until a logprob
rules it out. A token that fits no candidate is wrong.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from loadtest.chaos.history import Exchange, History, Json
from loadtest.chaos.spans import Label, label_of

# Float32 differs by rounding alone, and other weights differ by about 1.
_TOLERANCE = 0.001


@dataclass(slots=True)
class _Candidate:
    kv: Any  # transformers' cache, up to the end of the span
    logprobs: list[float]  # of the span's tokens
    best_logprobs: list[float]  # of the likeliest token at each of their positions


class TransformersReference:
    def __init__(self, history: History, boot_checkpoint: Path) -> None:
        self.tokens_checked = 0
        self._versions = history.versions
        self._adapters = history.adapters
        self._boot_checkpoint = boot_checkpoint
        self._models: dict[Label, Any] = {}
        # For so small a model, threads cost more than they save.
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()

    def flaw_in_labelled(self, exchange: Exchange, index: int, spans: list[Json]) -> str | None:
        output = exchange.outputs[index]
        if len(output.logprobs) != len(output.tokens):
            return f"{len(output.tokens)} tokens came with {len(output.logprobs)} logprobs"
        self.tokens_checked += len(output.tokens)

        is_greedy = not exchange.request.seed
        candidates: list[_Candidate] = []
        label = None
        for span in spans:
            before, label = label, label_of(span)
            tokens = [*exchange.prompt, *output.tokens[: span["end"]]]
            count = span["end"] - span["start"]
            recomputed = self._compute(label, tokens, count, kv=None)
            if not (before and self._may_keep_kv(before, label)):
                candidates = []
            candidates = [self._compute(label, tokens, count, each.kv) for each in candidates]
            for offset, logprob in enumerate(output.logprobs[span["start"] : span["end"]]):
                # The KV may be computed again before any token, but older KV never comes back.
                kept = [each for each in candidates if each is not recomputed]
                possible = [*kept, recomputed]
                candidates = [each for each in possible if _fits(each, offset, logprob, is_greedy)]
                if not candidates:
                    given = f"token {span['start'] + offset} has logprob {logprob:.4f}"
                    return f"{given}, and {label} {_describe(possible, offset)}; spans {spans}"
        return None

    def flaw_in_unlabelled(self, exchange: Exchange, index: int) -> str | None:
        """Without labels there are no weights to compare with, so these tokens don't count."""
        return None

    def _may_keep_kv(self, before: Label, label: Label) -> bool:
        if label.base != before.base and not self._versions[label.base].keeps_kv:
            return False
        return label.adapter == before.adapter or self._adapters[label.version].keeps_kv

    @torch.inference_mode()
    def _compute(self, label: Label, tokens: list[int], count: int, kv: Any) -> _Candidate:
        """Score the last `count` tokens. `kv` covers what preceded their span, and is used up."""
        # Each token is scored at the position before it.
        inputs = tokens[:-1] if kv is None else tokens[-count - 1 : -1]
        model = self._model(label)
        result = model(torch.tensor([inputs]), cache=kv, use_cache=True)
        logprobs = result.logits[0, -count:].log_softmax(dim=1)  # [count, vocabulary]
        return _Candidate(
            kv=result.cache,
            logprobs=logprobs[range(count), tokens[-count:]].tolist(),
            best_logprobs=logprobs.amax(dim=1).tolist(),
        )

    def _model(self, label: Label) -> Any:
        if label not in self._models:
            checkpoint = self._versions[label.base].checkpoint or self._boot_checkpoint
            self._models[label] = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint, dtype=torch.float32
            )
            if label.adapter and (folder := self._adapters[label.adapter].checkpoint):
                _merge(self._models[label], folder)
        return self._models[label]


def _merge(model: Any, adapter: Path) -> None:
    config = json.loads((adapter / "adapter_config.json").read_text())
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name, weight in model.named_parameters():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{module}.lora_A.weight" in tensors:
            change = tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
            weight.data = weight.data + config["lora_alpha"] / config["r"] * change


def _fits(candidate: _Candidate, offset: int, logprob: float, is_greedy: bool) -> bool:
    if is_greedy and logprob < candidate.best_logprobs[offset] - _TOLERANCE:
        return False
    return math.isclose(logprob, candidate.logprobs[offset], abs_tol=_TOLERANCE)


def _describe(candidates: list[_Candidate], offset: int) -> str:
    given = " or ".join(f"{each.logprobs[offset]:.4f}" for each in candidates)
    best = " or ".join(f"{each.best_logprobs[offset]:.4f}" for each in candidates)
    return f"gives it {given}, and the likeliest token {best}"
