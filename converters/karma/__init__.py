"""karma: two-arm rollouts, as MCAP and MP4.

As in every source, `source` finds recordings, `describe` makes an episode of one, `reference` reads it a second time
for verify, and `sample` writes examples.
`describe` builds on `arms` and `cameras`.
"""
