"""karma: two-arm rollouts, as MCAP and MP4."""
