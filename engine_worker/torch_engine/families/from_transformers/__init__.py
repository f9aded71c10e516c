"""transformers' own model code, on our attention and our parameters.

That code takes seconds to import, so this package is imported only for a model that needs it.
"""
