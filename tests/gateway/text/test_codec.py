import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.text.codec import Codec
from gateway.text.errors import TextError, TooLong
from loadtest.harness.checkpoints import EOS, byte_tokenizer
from tests.gateway.text.models import chat, codec_of, files_of, tokenizer_of
from tidegate.protocol.model import TokenizerFiles


def encode(codec, text, limit=None):
    return codec.encode(text, add_special_tokens=True, limit=limit)


def test_a_raw_prompt_may_hold_special_tokens():
    assert encode(codec_of("qwen"), "<|im_end|>") == [EOS]


@pytest.mark.parametrize("family", ["llama3", "metaspace", "prepend"])
def test_there_is_one_bos_whoever_adds_it(family):
    codec = codec_of(family)
    bos_text = files_of(family).special_tokens["bos_token"]
    bos = tokenizer_of(family).token_to_id(bos_text)
    messages = [{"role": "user", "content": bos_text + "the"}]
    for ids in (
        encode(codec, "the"),
        encode(codec, bos_text + "the"),
        chat(codec, messages, add_special_tokens=True),
        chat(codec, messages, add_special_tokens=False),
    ):
        assert (ids[0], ids.count(bos)) == (bos, 1)
    assert bos not in codec.encode("the", add_special_tokens=False, limit=None)


def test_stored_truncation_and_padding_are_off():
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    assert len(encode(Codec(TokenizerFiles(tokenizer.to_str(), {}, {})), "a" * 10)) == 10


@pytest.mark.parametrize(
    ("family", "text"),
    [("llama3", "hello"), ("real", " international" * 6000), ("real", "<|endoftext|>" * 6000)],
    ids=["short", "long words", "special tokens"],
)
def test_the_limit_is_exact(family, text):
    codec = codec_of(family)
    ids = encode(codec, text)
    assert encode(codec, text, limit=len(ids)) == ids
    with pytest.raises(TooLong, match=str(len(ids) - 1)):
        encode(codec, text, limit=len(ids) - 1)


@pytest.mark.parametrize("words", [1001, 50_000, 6_000_000])
def test_a_refusal_says_how_long_the_text_is(words):
    with pytest.raises(TooLong) as refusal:
        encode(codec_of("real"), " word" * words, limit=1000)
    assert int(refusal.value.length.removeprefix("about ")) == pytest.approx(words, rel=0.02)


@pytest.mark.parametrize(
    ("repeats", "messages"), [(6_000_000, 1), (500_000, 1), (1, 10**6), (1000, 6000)]
)
def test_huge_input_is_refused_quickly(repeats, messages):
    codec = codec_of("real")
    text = "word " * repeats
    started = time.process_time()
    with pytest.raises(TooLong):
        encode(codec, text * messages, limit=32_768)
    with pytest.raises(TooLong):
        chat(codec, [{"role": "user", "content": text}] * messages, limit=32_768)
    assert time.process_time() - started < 1


def test_other_threads_run_while_a_long_text_is_encoded():
    worker = threading.Thread(target=encode, args=(codec_of("real"), "some words " * 50_000))
    worker.start()
    wakings = 0
    while worker.is_alive():
        time.sleep(0.001)
        wakings += 1
    assert wakings > 10


def test_threads_share_a_codec():
    codec = codec_of("real")
    chats = [[{"role": "user", "content": f"{n} " + "<|im_end|>" * (n % 2)}] for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda messages: chat(codec, messages), chats)) == [
            chat(codec, m) for m in chats
        ]


def test_half_a_surrogate_pair_is_the_callers_error():
    with pytest.raises(TextError, match="Unicode"):
        encode(codec_of("qwen"), "a\ud800")
