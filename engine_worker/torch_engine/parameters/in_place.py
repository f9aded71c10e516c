from engine_worker.torch_engine.parameters.fixed import FixedParameters as InPlaceParameters

__all__ = ["InPlaceParameters"]
