"""`epireel view`: the report's pages, served from the store as it is now, with edits."""
