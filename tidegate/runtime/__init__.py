"""What gateway and worker processes share: settings, the HTTP server, keys and logs."""
