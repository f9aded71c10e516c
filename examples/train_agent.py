"""Makes a tiny model, serves it, and trains it through an agent that knows nothing of training.

The agent's task is to fill and drain a lock in turn. It needs `pip install openai-agents`.
"""

import asyncio
import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Literal

import agents
import httpx
import openai
import torch
from tiny_model import make_model
from transformers import set_seed

from tidegate import TrainerClient

STEPS, EPISODES, TURNS = 40, 16, 4
ACTIONS = ["fill", "drain"]
CALLS = [json.dumps([{"name": "work_lock", "arguments": {"action": each}}]) for each in ACTIONS]
STATES = ["The lock is empty.", "The water is high."]
PROMPTS = [*STATES, *(f"The tool's result: {each}" for each in STATES)]


async def run_agent(base_url: str) -> float:
    """An ordinary agent, which is given only a URL. Its reward is its share of useful calls."""
    useful = 0

    @agents.function_tool
    async def work_lock(action: Literal["fill", "drain"]) -> str:
        nonlocal useful
        useful += action == ACTIONS[useful % 2]
        return STATES[useful % 2]

    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        keeper = agents.Agent(
            name="keeper",
            model=agents.OpenAIChatCompletionsModel("tiny", client),
            model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
            tools=[work_lock],
            reset_tool_choice=False,
        )
        with contextlib.suppress(agents.MaxTurnsExceeded):
            await agents.Runner.run(keeper, STATES[0], max_turns=TURNS)
    return useful / TURNS


async def run_episode(fleet: TrainerClient, seed: int) -> tuple[float, list[dict]]:
    async with fleet.episode(sampling={"temperature": 1.0, "seed": seed}) as episode:
        reward = await run_agent(episode.base_url)
        return reward, await episode.atrajectories()


def probability_ratios(policy: torch.nn.Module, trajectory: dict) -> Iterator[torch.Tensor]:
    """For each token that the model sampled: its probability now, over that when it was sampled."""
    tokens = trajectory["token_ids"]
    logits = policy(torch.tensor([tokens])).logits[0].unbind()
    for place, token in enumerate(tokens):
        if trajectory["loss_mask"][place]:
            allowed = trajectory["sampling_masks"][place]  # by the grammar of a call
            logprob = logits[place - 1][allowed].log_softmax(0)[allowed.index(token)]
            yield (logprob - trajectory["logprobs"][place]).exp()


async def train(fleet: TrainerClient, policy: torch.nn.Module) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.002)
    for step in range(STEPS):
        fleet.push(policy, f"step-{step}")
        seeds = range(step * EPISODES, (step + 1) * EPISODES)
        episodes = await asyncio.gather(*(run_episode(fleet, seed) for seed in seeds))
        mean = sum(reward for reward, _ in episodes) / EPISODES
        print(f"step {step}  reward {mean:.2f}", flush=True)
        if mean >= 0.9:  # a model that ignores what has happened gets about 0.5
            return
        optimizer.zero_grad()
        for reward, trajectories in episodes:
            for trajectory in trajectories:
                loss = -(reward - mean) * sum(probability_ratios(policy, trajectory))
                loss.backward()
        optimizer.step()


def is_ready(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/ready", trust_env=False).is_success
    return False


if __name__ == "__main__":
    agents.set_tracing_disabled(True)
    set_seed(0)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        policy = make_model(folder, PROMPTS, CALLS)
        flags = [f"--port={port}", f"--state-dir={folder}", "--served-model-name=tiny"]
        flags += ["--return-sampling-mask", "--logprobs-mode=processed_logprobs"]
        server = subprocess.Popen(["tidegate", "serve", folder, "--log-level=warning", *flags])
        try:
            while server.poll() is None and not is_ready(url):
                time.sleep(0.2)
            with TrainerClient(url) as fleet:
                asyncio.run(train(fleet, policy))
        finally:
            server.terminate()
            server.wait()
