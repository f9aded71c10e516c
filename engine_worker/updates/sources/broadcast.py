from engine_worker.updates.groups import BroadcastGroups

__all__ = ["BroadcastGroups"]
