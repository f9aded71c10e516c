from engine_worker.updates.target import Passthrough as InPlace

__all__ = ["InPlace"]
