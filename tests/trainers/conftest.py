import pytest

TORCH = {
    "engine": "torch",
    "device": "cpu",
    "kv_cache_memory": "64MiB",
    "logprobs_mode": "processed_logprobs",
}


@pytest.fixture
def two_workers(fleet):
    """TRL's asynchronous trainer asks for its model by the folder's path."""
    gateway = {"return_sampling_mask": True, "admin_key": "secret"}
    return fleet.start(workers=2, gateway=gateway, served_model_name=fleet.model, **TORCH)
