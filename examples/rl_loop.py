"""A small policy-gradient loop that teaches a served model to answer in digits.

Start `tidegate serve`, then run this beside it. It needs transformers, which the `dev` extra has.
"""

import argparse

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tidegate import TrainerClient

QUESTION = [{"role": "user", "content": "Pick a number."}]
ROLLOUTS, TOKENS = 16, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one being served"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    policy = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=flags.learning_rate)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]

    with (
        TrainerClient(flags.url) as fleet,
        httpx.Client(base_url=flags.url, timeout=300, trust_env=False) as http,
    ):
        for step in range(flags.steps):
            version = fleet.push(policy.named_parameters(), f"step-{step}")

            sampling = {
                "n": ROLLOUTS,
                "max_tokens": TOKENS,
                "ignore_eos": True,
                "logprobs": 0,
                "seed": step,
            }
            reply = http.post(
                "/inference/v1/generate", json={"token_ids": prompt, "sampling_params": sampling}
            )
            rollouts = reply.raise_for_status().json()["choices"]
            tokens = torch.tensor([rollout["token_ids"] for rollout in rollouts])
            sampled = torch.tensor(
                [[entry["logprob"] for entry in r["logprobs"]["content"]] for r in rollouts]
            )
            # Nothing else updates this fleet, so every token is on-policy. An asynchronous trainer
            # would weigh or drop tokens by their spans here.
            assert {
                span["version"] for rollout in rollouts for span in rollout["weight_versions"]
            } == {version}

            rewards = (
                torch.tensor([[tokenizer.decode(t).isdigit() for t in row] for row in tokens])
                .float()
                .mean(1)
            )
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            inputs = torch.cat([torch.tensor([prompt] * ROLLOUTS), tokens], dim=1)
            logits = policy(inputs, logits_to_keep=TOKENS + 1).logits[:, :-1]
            logprobs = logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
            # The ratio corrects for the small difference between the server's arithmetic and the trainer's.
            loss = -((logprobs - sampled).exp() * advantages[:, None]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(
                f"step {step}  reward {rewards.mean():.2f}  {tokenizer.decode(tokens[0])!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
