"""A fleet's recorded intent, its workers' reports, and the readiness that follows from them."""
