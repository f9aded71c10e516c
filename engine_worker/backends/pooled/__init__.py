"""The backend of a model that embeds or classifies."""
