"""Every write to a store: a new episode, its next revision, the log of its edits, and the commit."""
