"""A small policy-gradient loop that teaches a served model to answer in digits.

Start `tidegate serve`, then run this beside it. If the server has an admin key, put it in
TIDEGATE_ADMIN_KEY. A rollout here is one sampled answer.
"""

import argparse
import os

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tidegate import TrainerClient

QUESTION = [{"role": "user", "content": "Pick a number."}]
ROLLOUTS = 16
TOKENS = 8


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one being served"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    return parser.parse_args()


def sample(
    http: httpx.Client, prompt: list[int], *, seed: int, version: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that the fleet samples, and their logprobs. Both are [ROLLOUTS, TOKENS]."""
    sampling = {
        "n": ROLLOUTS,
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "logprobs": 0,
        "seed": seed,
    }
    # With `weight_version`, the fleet answers 409 if anyone else has updated it since our push.
    body = {"token_ids": prompt, "sampling_params": sampling, "weight_version": version}
    reply = http.post("/inference/v1/generate", json=body).raise_for_status()

    tokens = []
    logprobs = []
    for rollout in reply.json()["choices"]:
        if rollout["finish_reason"] == "abort":
            raise RuntimeError("a pause or an abort cut a rollout short")
        tokens.append(rollout["token_ids"])
        logprobs.append([entry["logprob"] for entry in rollout["logprobs"]["content"]])
    return torch.tensor(tokens), torch.tensor(logprobs)


def reward(tokenizer, rollout: torch.Tensor) -> float:
    """The share of a rollout's tokens that are digits."""
    digits = sum(tokenizer.decode(token).isdigit() for token in rollout)
    return digits / len(rollout)


def policy_logprobs(policy, prompt: list[int], tokens: torch.Tensor) -> torch.Tensor:
    """The trainer's own logprobs of the sampled tokens, with gradients: [ROLLOUTS, TOKENS]."""
    prompts = torch.tensor([prompt] * ROLLOUTS)
    inputs = torch.cat([prompts, tokens], dim=1)
    # The logits at each position predict the next token, so the last position's are of no use.
    logits = policy(inputs, logits_to_keep=TOKENS + 1).logits[:, :-1]
    logprobs = logits.log_softmax(-1)  # [ROLLOUTS, TOKENS, vocabulary]
    return logprobs.gather(2, tokens.unsqueeze(2)).squeeze(2)


def main() -> None:
    flags = parse_flags()
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    policy = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=flags.learning_rate)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]

    key = os.environ.get("TIDEGATE_ADMIN_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        TrainerClient(flags.url, admin_key=key) as fleet,
        httpx.Client(base_url=flags.url, headers=headers, timeout=300, trust_env=False) as http,
    ):
        for step in range(flags.steps):
            version = fleet.push(policy, f"step-{step}")
            tokens, sampled_logprobs = sample(http, prompt, seed=step, version=version)

            rewards = torch.tensor([reward(tokenizer, rollout) for rollout in tokens])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            # The server's arithmetic differs a little from the trainer's, so the tokens came from
            # a slightly different distribution. The ratio of probabilities corrects for that.
            ratios = (policy_logprobs(policy, prompt, tokens) - sampled_logprobs).exp()
            loss = -(ratios * advantages[:, None]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            example = tokenizer.decode(tokens[0])
            print(f"step {step}  reward {rewards.mean():.2f}  {example!r}", flush=True)

        fleet.push(policy, f"step-{flags.steps}")  # the result of the last step


if __name__ == "__main__":
    main()
