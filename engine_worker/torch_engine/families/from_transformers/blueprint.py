from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel

Blueprint = EmptyModel  # OLD NAME
