"""Defaults that both a function and `--help` show. They are here so that `--help` need not load NumPy."""

DEFAULT_URI = "ws://127.0.0.1:8112"
DEFAULT_STRIDE = 30
DEFAULT_TIMEOUT_S = 300.0
