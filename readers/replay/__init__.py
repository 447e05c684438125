"""Streaming episodes to the prefix server, and a stand-in for that server."""
