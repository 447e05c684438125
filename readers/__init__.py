"""Reading stores. Nothing here writes, or knows a source's file layout."""
