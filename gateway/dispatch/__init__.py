"""A request's life: links, routing and spans."""
