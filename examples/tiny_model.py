"""A tiny model for train_agent.py. It has learnt a few replies, and picks among them at random."""

import random

import torch
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM


def make_model(folder: str, prompts: list[str], replies: list[str]) -> MistralForCausalLM:
    smol = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    words = [*replies, *prompts, "user", "assistant"]
    tokenizer = smol.train_new_from_iterator(words, vocab_size=400, show_progress=False)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"sliding_window": 24, "initializer_range": 0.3}
    model = MistralForCausalLM(MistralConfig(vocab_size=len(tokenizer), **sizes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(60):
        turns = []
        for _ in range(8):
            turns.append({"role": "user", "content": random.choice(prompts)})
            turns.append({"role": "assistant", "content": random.choice(replies)})
        tokens = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
