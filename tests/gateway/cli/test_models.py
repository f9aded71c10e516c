"""How `tidegate serve` reads several models, and shares the machine among them."""

import shlex
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from engine_worker.backends.needs import measure
from gateway.cli import main
from gateway.cli.shares import shares_of_several
from gateway.cli.state_folder import state_folder
from tests.support.pooling_models import write_embedder
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.needs import Needs

GIB = 1 << 30
CHAT = Needs(generates=True, parameters=8 * GIB, host_size=16 * GIB, gpu_sizes=[])
SMALL = replace(CHAT, parameters=GIB)
EMBEDDER = replace(CHAT, generates=False, parameters=GIB // 8)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("runs/Qwen3", "lr=3e-4", "模型", "嵌入"):
        (tmp_path / folder).mkdir(parents=True)
    return lambda line: main.read_serve(shlex.split(line))[0]


@pytest.mark.parametrize(
    ("line", "fleets"),
    [
        ("org/Qwen3", ["default"]),
        ("org/Qwen3 org/MiniLM", ["Qwen3", "MiniLM"]),
        ("org/Qwen3 runs/Qwen3/", ["org-Qwen3", "runs-Qwen3"]),
        ("./runs/Qwen3 org/Qwen3", ["runs-Qwen3", "org-Qwen3"]),
        ("org/Qwen3 Qwen3=org/MiniLM", ["org-Qwen3", "Qwen3"]),
        ("policy=org/Qwen3 teacher=org/Qwen3 lr=3e-4", ["policy", "teacher", "lr_3e-4"]),
        ("org/Qwen3 org/MiniLM --for MiniLM --fleet embed", ["Qwen3", "embed"]),
    ],
)
def test_fleets_are_named_after_their_models(read, line, fleets):
    assert [model.fleet for model in read(line)] == fleets


def test_folders_with_no_latin_letter_get_fleets_of_their_own(read):
    first, second = read("模型 嵌入")
    assert first.fleet != second.fleet
    assert [model.fleet for model in read("嵌入 模型")] == [second.fleet, first.fleet]


def test_a_flag_is_for_every_model_unless_it_follows_for(read):
    chat, tuned, embedder = read(
        "org/Qwen3 tuned=runs/Qwen3 org/MiniLM --workers 2 --max-model-len 99 "
        "--for org/Qwen3 --lora-modules a=org/a b=org/b --tool-call-parser hermes "
        "--for=MiniLM --workers 1 --for tuned --max-model-len 50"
    )
    assert [each.settings.workers for each in (chat, tuned, embedder)] == [2, 2, 1]
    assert [each.worker.max_model_len for each in (chat, tuned, embedder)] == [99, 50, 99]
    assert [len(each.worker.lora_modules) for each in (chat, tuned)] == [2, 0]
    assert [each.gateway.tool_call_parser for each in (chat, tuned)] == ["hermes", "auto"]
    assert [each.name for each in (chat, tuned)] == ["org/Qwen3", "tuned"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a b --served-model-name c", "--served-model-name is about one model"),
        ("a b --lora-modules c=d", "as in --for a --lora-modules"),
        ("a b --for a --api-key k", "--api-key is for the whole server"),
        ("a --workers 2 b", "'b' stands apart"),
        ("a --for a --workers 2 b", "list every MODEL before any --for"),
        ("a b --for c --workers 2", "the models are a, b"),
        ("a b --for --workers 2", "--for needs a MODEL"),
        ("org/Qwen3 runs/Qwen3 --for Qwen3 --fresh", "fits org/Qwen3 and runs/Qwen3"),
        ("a a", "would both answer to 'a'"),
        ("a b --for b --served-model-name a", "would both answer to 'a'"),
        ("runs/Qwen3 ./runs/Qwen3", "would both be the fleet"),
    ],
)
def test_what_could_mean_two_things_is_refused(read, line, words):
    with pytest.raises(Fatal, match=words):
        read(line)


def test_a_model_has_the_same_state_folder_beside_any_others(read):
    lines = ("org/Qwen3", "org/Qwen3 org/MiniLM", "org/Qwen3 runs/Qwen3")
    assert len({state_folder(read(line)[0], 8000, shares_state_dir=False) for line in lines}) == 1


def shared(models, needs, gpu_sizes=()):
    by_fleet = {
        model.fleet: replace(each, gpu_sizes=[size * GIB for size in gpu_sizes])
        for model, each in zip(models, needs, strict=True)
    }
    return shares_of_several(models, by_fleet, ["x", "y"][: len(gpu_sizes)], 0.9)


def test_shared_flags_for_generating_leave_an_embedder_alone(read):
    models = read("a b c --max-model-len 4096 --prefill-workers 1 --for c --max-model-len 64")
    shares = shared(models, [CHAT, EMBEDDER, EMBEDDER])
    assert [(each.settings.role, each.settings.max_model_len) for each in shares] == [
        ("decode", 4096),
        ("prefill", 4096),
        ("both", None),
        ("both", 64),
    ]


def test_a_models_weights_are_counted_where_there_is_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("engine_worker.backends.needs._gpu_sizes", lambda: [GIB])
    tensors = load_file(write_embedder(tmp_path) / "model.safetensors")
    needs = measure(str(tmp_path), None, on_gpus=True)
    assert not needs.generates
    assert needs.parameters == sum(tensor.size for tensor in tensors.values())


def test_on_one_gpu_an_embedder_gets_little_and_the_pools_share_the_rest(read):
    shares = shared(read("a b c"), [CHAT, SMALL, EMBEDDER], [80])
    chat, small, embedder = (each.settings.gpu_memory_utilization * 80 for each in shares)
    assert chat + small + embedder == pytest.approx(72)
    assert embedder == 2 and chat > small > 10


def test_models_spread_over_the_gpus_and_keep_what_they_ask_for(read):
    shares = shared(read("c b a"), [EMBEDDER, SMALL, CHAT], [80, 80])
    assert [each.gpu for each in shares] == ["y", "y", "x"]
    assert shares[2].settings.gpu_memory_utilization == 0.9

    models = read("a b --device cuda:1 --for b --gpu-memory-utilization 0.5 --workers 2")
    shares = shared(models, [CHAT, SMALL], [80, 80])
    assert {(each.gpu, each.settings.device) for each in shares} == {("y", "cuda")}
    portions = [each.settings.gpu_memory_utilization for each in shares]
    assert portions == pytest.approx([0.4, 0.25, 0.25])


def test_models_that_do_not_fit_together_are_named(read):
    with pytest.raises(Fatal, match=r"has 21\.6 GiB .* a needs 18\.0 GiB, b needs 4\.0 GiB"):
        shared(read("a b"), [CHAT, SMALL], [24])


def test_on_the_cpu_each_model_may_use_every_core_and_pools_leave_half_the_memory(
    read, monkeypatch
):
    monkeypatch.setattr("gateway.cli.shares.usable_cores", lambda: 6)
    shares = shared(read("a b c --for b --workers 3"), [CHAT, SMALL, EMBEDDER])
    assert [each.settings.threads for each in shares] == [None, 2, 2, 2, None]
    assert [each.settings.kv_cache_memory for each in shares] == [*[2 * GIB] * 4, None]
