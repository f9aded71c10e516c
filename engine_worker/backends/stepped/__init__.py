"""The backend that steps an engine of our own."""
