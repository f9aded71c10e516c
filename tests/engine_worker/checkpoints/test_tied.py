"""A config that says "tied", beside a head of its own."""

import pytest
from safetensors.numpy import load_file

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.files import has_distinct_head, in_layout
from engine_worker.checkpoints.tensor import WeightsError
from loadtest.harness.checkpoints import edited_checkpoint, write_checkpoint
from tests.engine_worker.checkpoints.folders import (
    assert_computes_as_transformers,
    contents,
    load,
    saved_again,
    sidecar_spec,
    stored_in,
    with_config,
)


@pytest.fixture(scope="module")
def mislabelled(tiny, tmp_path_factory):
    return with_config(tiny, tmp_path_factory.mktemp("mislabelled"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def hashes(folder):
    loaded = load(folder)
    return loaded.card.digest, loaded.boot.fingerprint


def test_it_computes_as_in_transformers(mislabelled):
    assert_computes_as_transformers(mislabelled)


def test_it_is_the_model_that_a_corrected_config_describes(mislabelled, tiny):
    assert hashes(mislabelled) == hashes(tiny)


def test_a_head_that_copies_the_embedding_stays_tied(tied, tmp_path):
    copied = edited_checkpoint(tied, tmp_path / "a", lambda t: t.update({LM_HEAD: t[EMBEDDING]}))
    assert hashes(copied) == hashes(tied)


def test_a_head_stands_for_an_embedding_that_was_not_saved(tied, tmp_path):
    def keep_only_the_head(tensors):
        tensors[LM_HEAD] = tensors.pop(EMBEDDING)

    folder = edited_checkpoint(tied, tmp_path / "a", keep_only_the_head)
    arranged = in_layout(stored_in(folder), load(tied).spec.shapes)
    assert contents(arranged) == contents(stored_in(tied))


def test_a_head_in_another_shard_is_found(mislabelled, tmp_path):
    assert has_distinct_head(saved_again(mislabelled, tmp_path, max_shard_size="100KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2


@pytest.mark.parametrize("family", ["llama", "olmo"], ids=["parsed", "only-vllm"])
def test_an_update_must_have_a_head_whatever_its_config_says(mislabelled, tiny, tmp_path, family):
    def copy(source, name):
        return with_config(source, tmp_path / name, model_type=family, architectures=None)

    folder = copy(mislabelled, "own")
    spec = sidecar_spec(folder)
    assert LM_HEAD in spec.shapes
    spec.check_config(folder)
    spec.check_config(copy(tiny, "corrected"))
    with pytest.raises(WeightsError, match="tie_word_embeddings"):
        spec.check_config(edited_checkpoint(folder, tmp_path / "tied", lambda t: t.pop(LM_HEAD)))


def test_transformers_saves_it_with_its_head(mislabelled, tmp_path):
    saved = saved_again(mislabelled, tmp_path)
    spec = load(mislabelled).spec
    spec.check_config(saved)
    assert load_file(saved / "model.safetensors").keys() == spec.shapes.keys()
