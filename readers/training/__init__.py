"""What training needs beyond windows: shuffling, weights, statistics, normalising and splits."""
