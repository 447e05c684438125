"""`epireel verify`: a store against its own records, and against the originals."""
