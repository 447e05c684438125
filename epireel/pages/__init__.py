"""What a person looks at: summaries, players and plots for notebooks, and the static report."""
