"""Creation, validation and evaluation of environments, and their baseline policies."""
