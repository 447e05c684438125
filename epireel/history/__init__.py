"""What users do with a store's history: read its log, tag a version, compare two, and prune the rest."""
