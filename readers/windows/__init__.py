"""Windows: what is asked for, which ones exist, and reading them."""
