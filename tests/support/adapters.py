"""Random LoRA adapters, as PEFT saves them."""

from loadtest.harness.adapters import PROJECTIONS, adapter_files, adapter_tensors, write_adapter

__all__ = ["PROJECTIONS", "adapter_files", "adapter_tensors", "write_adapter"]
