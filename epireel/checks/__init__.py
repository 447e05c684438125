"""Finding faults and lags in the data itself, whatever its source.

`run` decodes each episode once into `traces`, a few numbers a row, which `cache` keeps. The rules in `pictures` and
`values` look at those and at the table, as `evidence`. `episode` calls the rules. `groups` compares episodes, `curves`
and `lags` measure lags, `marks` puts findings into the mask, and `summary` prints them. `keeping` saves them in the
store, and `known` says which are still open. `duplicates` serves both the summary and `known`.

To add a check, see the top of kinds.py.
"""
