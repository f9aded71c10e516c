"""The inference routes, one file each."""
