from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from loadtest.harness.checkpoints import REAL_MODEL, write_checkpoint
from tests.engine_worker.torch_engine.agreement import TOLERANCE, AgreesWithTransformers
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    boot,
    boot_on_path,
    chunk,
    reference,
    reference_model,
)
from tidegate.protocol.sampling import Sampling


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])


@pytest.fixture(scope="module", params=["compiled", "plain"])
def engine(request, folder):
    return boot_on_path(folder, request.param)


class TestNativeCode(AgreesWithTransformers):
    pass


@pytest.mark.slow
def test_greedy_tokens_of_the_real_model():
    files = [
        hf_hub_download(REAL_MODEL, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    ]
    real = Path(files[0]).parent
    text = "<|im_start|>user\nWhy does the sea have tides?<|im_end|>\n<|im_start|>assistant\n"
    tokens = Tokenizer.from_file(files[2]).encode(text).ids
    engine, sampling = boot(real), Sampling(max_tokens=24, temperature=0, logprobs=0)
    asked, start, scores = len(tokens), 0, []
    for _ in range(sampling.max_tokens):
        (result,) = engine.step([chunk(tokens, range(8), start, sampling=sampling)])
        start, tokens = len(tokens), [*tokens, result.token]
        scores.append(result.score[0])

    expected = reference(real, tokens[:-1])[asked - 1 :].max(1)
    reference_model.cache_clear()
    assert tokens[asked:] == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(scores), expected.values, atol=TOLERANCE, rtol=0)
