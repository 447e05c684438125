"""Where a stream's pictures come from, and how each profile turns them into chunks."""
