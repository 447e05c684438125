"""Every write to a store: the one writer, the picture profiles, the transaction and edits."""
