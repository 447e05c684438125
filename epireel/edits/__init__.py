"""What users ask to have changed, checked and turned into edits."""
