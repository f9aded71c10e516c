"""`--deterministic`: arithmetic in which a row's bits depend only on its own sequence."""
