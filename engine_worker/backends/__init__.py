"""What turns a worker's sequences into tokens. Each one meets `membership.backend.Backend`."""
