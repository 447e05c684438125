"""`epireel check` on real episodes with planted faults."""
