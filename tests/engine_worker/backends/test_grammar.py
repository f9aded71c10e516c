"""Which tokens a grammar allows, also when the tokenizer has more or fewer than the model."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest

from engine_worker.backends.grammar import GrammarCompiler
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from loadtest.harness.checkpoints import EOS, VOCAB_SIZE, byte_tokenizer
from tidegate.protocol.sampling import Sampling


def with_a_special_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<image>"])
    return tokenizer.to_str()


def with_an_added_word():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["ab"])
    return tokenizer.to_str()


def with_a_merge():
    document = json.loads(byte_tokenizer().to_str())
    document["model"]["vocab"]["ab"] = VOCAB_SIZE
    document["model"]["merges"] = [["a", "b"]]
    return json.dumps(document)


@pytest.mark.parametrize(
    ("tokenizer_json", "vocab_size"),
    [
        pytest.param(with_a_special_token(), VOCAB_SIZE, id="one more special token"),
        pytest.param(with_an_added_word(), VOCAB_SIZE, id="one more added word"),
        pytest.param(with_a_merge(), VOCAB_SIZE, id="one more merge"),
        pytest.param(byte_tokenizer().to_str(), VOCAB_SIZE + 100, id="a padded model"),
    ],
)
def test_a_grammar_allows_just_the_tokens_that_both_have(tokenizer_json, vocab_size):
    card = SimpleNamespace(vocab_size=vocab_size, eos_token_ids=[EOS, VOCAB_SIZE + 200])
    compiler = GrammarCompiler(card, SimpleNamespace(tokenizer_json=tokenizer_json))
    sequence = Sequence(("link", 0), [5], 1, Sampling(9, stop_token_ids=[EOS]))
    refusal = asyncio.run(
        compiler.constrain(Scheduler(MemoryPlan(1), 16, 1, 16), [sequence], ("regex", "ab"))
    )
    assert refusal is None

    output = []
    for expected in [*map(byte_tokenizer().token_to_id, "ab"), EOS]:
        mask = np.frombuffer(sequence.grammar.allowed(output), np.uint8)
        assert np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist() == [expected]
        output.append(expected)


def test_short_forced_text_is_spelled_as_the_tokenizer_spells_it():
    card = SimpleNamespace(vocab_size=VOCAB_SIZE + 1, eos_token_ids=[EOS])
    compiler = GrammarCompiler(card, SimpleNamespace(tokenizer_json=with_a_merge()))
    sequence = Sequence(("link", 0), [5], 1, Sampling(9, stop_token_ids=[EOS]))
    asyncio.run(
        compiler.constrain(Scheduler(MemoryPlan(1), 16, 1, 16), [sequence], ("choice", '["abab!"]'))
    )
    mask = np.frombuffer(sequence.grammar.allowed([]), np.uint8)
    assert np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist() == [VOCAB_SIZE]


def test_repeated_forced_text_is_not_tokenised_ahead():
    """That would cost each choice the whole text in each step. It shows as a single spelling."""
    card = SimpleNamespace(vocab_size=VOCAB_SIZE + 1, eos_token_ids=[EOS])
    compiler = GrammarCompiler(card, SimpleNamespace(tokenizer_json=with_a_merge()))
    sequence = Sequence(("link", 0), [5], 1, Sampling(9, stop_token_ids=[EOS]))
    asyncio.run(
        compiler.constrain(Scheduler(MemoryPlan(1), 16, 1, 16), [sequence], ("regex", "(ab){9}"))
    )
    mask = np.frombuffer(sequence.grammar.allowed([]), np.uint8)
    allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
    assert allowed == [byte_tokenizer().token_to_id("a"), VOCAB_SIZE]
