"""Triton's interpreter accepts code that its compiler refuses, and the compiler needs no GPU."""

import pytest

triton = pytest.importorskip("triton")


def machine_code(kernel, pointers, constants):
    """A pointer whose type is None is passed as None."""
    from triton.backends.compiler import GPUTarget

    signature = {name: pointers.get(name) or "constexpr" for name in kernel.arg_names}
    absent = {name: None for name, kind in pointers.items() if kind is None}
    source = triton.compiler.ASTSource(kernel, signature, constants | absent)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize(
    ("partial", "sinks", "softcap"), [(False, None, 0), (False, "*bf16", 0), (True, "*bf16", 50.0)]
)
@pytest.mark.slow
def test_attention_compiles_for_an_h100(partial, sinks, softcap):
    from engine_worker.torch_engine.kernels.cuda.attention_kernels import attend

    pointers = {"qkv": "*bf16", "cache": "*bf16", "tiles": "*i64", "blocks": "*i64", "sinks": sinks}
    pointers["out"] = "*fp32" if partial else "*bf16"
    pointers["log_masses"] = "*fp32" if partial else None
    shape = {"HEADS": 64, "KV_HEADS": 8, "DIM": 64, "PADDED_DIM": 64, "QUERIES": 16, "KEYS": 64}
    scores = {"SCALE": 0.125, "SOFTCAP": softcap, "WINDOW": 128, "PARTIAL": partial}
    assert machine_code(attend, pointers, shape | scores)


@pytest.mark.slow
def test_storing_compiles_for_an_h100():
    from engine_worker.torch_engine.kernels.cuda.row_kernels import store

    pointers = {"qkv": "*bf16", "cache": "*bf16", "slots": "*i64"}
    assert machine_code(store, pointers, {"QUERY_WIDTH": 4096, "KV_WIDTH": 1024, "SPAN": 1024})
