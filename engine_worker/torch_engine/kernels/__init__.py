"""The operators that a forward pass runs on, for each kind of device."""
