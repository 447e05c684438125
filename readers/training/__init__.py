"""What training needs beyond windows: shuffling, weights, statistics and splits."""
