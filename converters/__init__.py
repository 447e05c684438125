"""Recordings in, stores out: a package for each source, and every write to a store."""
