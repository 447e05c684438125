"""A mapping says what a recording's values mean. It is one step from a source's description to the writer's.

It knows no source, and reads and writes no picture: it only chooses which frame each row shows.

    rules.py        what a mapping can say, as typed values
    parsing.py      a YAML file or a dict into those, or an error with its line
    episode.py      applies a rule to an episode. Start here

The other files each hold one part of that step:

    keys.py         the keys that an episode offers, as `epireel inspect` prints them
    cuts.py         which rows become an episode
    rows.py         the new rows, and where intervals of the old ones lie on them
    vectors.py      the state and the action, with `units.py`, `resampling.py` and `origins.py`
    source_rows.py  the source's own values, which stay in the store
    labels.py       a stored episode's labels on the new rows
"""
