from tidegate.protocol.wire import LineSplitter

__all__ = ["LineSplitter"]
