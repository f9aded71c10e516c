"""What a trainer imports to update a fleet's weights. This package needs torch."""

from tidegate.trainer.trl_plugin import plug_into_trl

__all__ = ["plug_into_trl"]
