from engine_worker.updates.target import PendingCommit as Offer

__all__ = ["Offer"]
