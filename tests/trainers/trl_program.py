"""Trains a tiny model with TRL to prefer letters, and prints each step's metrics as JSON.

Takes the trainer ("grpo" or "async"), a gateway's URL, a checkpoint and an output folder.
"""

import json
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from tidegate.trainer import plug_into_trl

# After a few more, every rollout has the full reward, and the asynchronous trainer drops them all.
STEPS = 4


def share_of_letters(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(letter.isascii() and letter.isalpha() for letter in text) / 8 for text in texts]


class PrintMetrics(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **_):
        print("\nmetrics", json.dumps(logs), flush=True)


def attend_on_the_cpu(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's call for packed sequences, whose causal mask ends at the bottom right."""
    queries = query.split(cu_seqlens_q.diff().tolist())
    keys = key.split(cu_seqlens_k.diff().tolist())
    values = value.split(cu_seqlens_k.diff().tolist())
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads_first = [each.transpose(0, 1) for each in (q, k, v)]
        output = F.scaled_dot_product_attention(
            *heads_first, attn_mask=visible, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def trainer_and_config(kind, settings):
    import trl

    if kind == "grpo":
        return trl.GRPOTrainer, trl.GRPOConfig(use_vllm=True, vllm_mode="server", **settings)
    # The asynchronous trainer needs a GPU for these two, whatever its server is.
    module = trl.trainer.async_grpo_trainer
    module.get_peak_flops_per_device = lambda *_: None
    module._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend_on_the_cpu)
    config = trl.AsyncGRPOConfig(max_staleness=0, token_budget=600, **settings)
    return trl.AsyncGRPOTrainer, config


def main(kind, url, checkpoint, output):
    plug_into_trl()
    settings = {
        "output_dir": output,
        "vllm_server_base_url": url,
        "use_cpu": True,
        "bf16": False,
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 64,
        "num_generations": 16,
        "max_completion_length": 8,
        "top_p": 0.9,
        "top_k": 200,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    trainer_class, config = trainer_and_config(kind, settings)
    prompts = [[{"role": "user", "content": str(number)}] for number in range(1000)]
    trainer_class(
        model=checkpoint,
        args=config,
        reward_funcs=share_of_letters,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=AutoTokenizer.from_pretrained(checkpoint),
        callbacks=[PrintMetrics()],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
