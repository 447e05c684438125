"""A conversion, from the recordings under SRC to committed episodes.

`discovery` finds the recordings, and `ids` makes their ids unique. `planner` decides what each one needs. A `job` does
that, in one of the `executors`. `run` commits the results, and `summary` reports them.
"""
