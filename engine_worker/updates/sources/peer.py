from engine_worker.updates.peer import open_peer

__all__ = ["open_peer"]
