from tidegate.protocol.wire import Malformed, describe

__all__ = ["Malformed", "describe"]
