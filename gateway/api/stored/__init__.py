"""Stored responses: what requests ask of them, how they are kept in Redis, and how it is called."""
