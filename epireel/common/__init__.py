"""Helpers that know nothing of recordings or stores, and import nothing else of ours."""
