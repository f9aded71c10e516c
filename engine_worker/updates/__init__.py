"""Bringing a worker's weights into line with the fleet's."""
