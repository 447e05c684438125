"""Finding faults and lags in the data itself, whatever its source.

`run` decodes each episode once into `traces`, a few numbers a row, which `cache` keeps. The rules in `pictures` and
`values` look at those and at the table, as `evidence`. `episode` calls the rules. `groups` compares episodes, `curves`
and `lags` measure lags, `marks` puts findings into the mask, and `summary` prints them.

To add a check:

1. Give it a row in `kinds.CHECKS`, and its limit, if it has one, a field in `kinds.Limits`.
2. Write its rule in `pictures` or `values`: a function from Evidence and Limits to Findings.
3. Add the rule to `episode.INDEPENDENT_RULES`, and plant the fault in tests/checks/test_checks.py.

If the rule needs a new number from each frame, add that to `traces._Tracer.add`.
"""
