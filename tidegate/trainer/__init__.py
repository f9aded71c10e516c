"""What a trainer imports to update a fleet's weights. This package needs torch."""
