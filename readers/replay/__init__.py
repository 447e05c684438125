"""Streaming episodes to the prefix server, and a stand-in for that server."""

DEFAULT_URI = "ws://127.0.0.1:8112"
DEFAULT_STRIDE = 30
DEFAULT_TIMEOUT_S = 300.0
