"""Seeded changes to valid input. EPIREEL_FUZZ=20 makes twenty times as many."""

import json
import os
import random
from contextlib import suppress

RUNS = 1500
FACTOR = int(os.environ.get("EPIREEL_FUZZ", 1))
ODD_VALUES = [None, -1, 0, 2**70, 1.5, 1e300, "", "../x", "{x}", [], {}, [[5, 1]], {"a": []}, True]


def mutations(data, runs=RUNS):
    draw = random.Random(0)
    for _ in range(runs * FACTOR):
        changed = bytearray(data)
        for _ in range(draw.choice([1, 1, 2, 8])):
            place, length = draw.randrange(len(changed) + 1), draw.choice([0, 1, 1, 1, 4, 8, 200])
            new = draw.choice([draw.randbytes(length), b"\xff" * length, bytes(length), b"", draw.randbytes(1)])
            changed[place : place + length] = new
        yield bytes(changed)


def outcomes(parse, inputs, error):
    """Whether each input was accepted. Any other exception than `error` fails the test."""
    taken = []
    for data in inputs:
        taken.append(False)
        with suppress(error):
            parse(data)
            taken[-1] = True
    return set(taken)


def with_odd_values(content, runs):
    """Copies of a JSON value, each with one part replaced or gone."""
    draw = random.Random(0)
    for _ in range(runs * FACTOR):
        changed = place = json.loads(json.dumps(content))
        while True:
            key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not place[key] or not isinstance(place[key], dict | list) or draw.random() < 0.3:
                break
            place = place[key]
        place[key] = draw.choice(ODD_VALUES)
        if draw.random() < 0.1:
            del place[key]
        yield changed
