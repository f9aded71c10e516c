from engine_worker.checkpoints.naming import is_adapter_tensor as is_adapter_tensor  # OLD NAME
