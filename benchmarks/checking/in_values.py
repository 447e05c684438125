"""Faults in a real episode's state, action and times. Each function plants one, in a copy."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .episodes import Episode, Planted
from .in_pictures import Random, length_of


def _rows(episode: Episode, random: Random) -> tuple[int, int]:
    length = length_of(random, episode.fps, 2.5)
    start = int(random.integers(20, len(episode.state) - length - 20))
    return start, start + length


def _moving(episode: Episode, random: Random) -> int:
    ranges = np.minimum(np.ptp(episode.state, axis=0), np.ptp(episode.action, axis=0))
    return int(random.choice(np.flatnonzero(ranges > 0.25 * ranges.max())))


def not_finite(episode: Episode, random: Random) -> Planted:
    key, (start, stop) = str(random.choice(["state", "action"])), _rows(episode, random)
    getattr(episode, key)[start:stop, _moving(episode, random)] = random.choice([np.nan, np.inf])
    return Planted("not_finite", ("not_finite",), key, start, stop)


def jump(episode: Episode, random: Random) -> Planted:
    """By a half to twice the widest range of an element."""
    key, (start, stop), element = (
        str(random.choice(["state", "action"])),
        _rows(episode, random),
        _moving(episode, random),
    )
    values = getattr(episode, key)
    values[start:stop, element] += random.choice([-1, 1]) * random.uniform(0.5, 2) * np.ptp(values, axis=0).max()
    return Planted(f"jump of the {key}", ("jump",), key, start, stop)


def stuck(episode: Episode, random: Random) -> Planted | None:
    """Where that puts an element off by a tenth of the widest range."""
    for _ in range(100):
        (start, stop), element = _rows(episode, random), _moving(episode, random)
        own = episode.state[start - 1 : stop, element]
        if np.ptp(own) > 0.1 * np.ptp(episode.state, axis=0).max() and np.ptp(
            episode.action[start - 1 : stop, element]
        ):
            elements = slice(None) if (is_whole := random.random() < 0.3) else element
            episode.state[start:stop, elements] = episode.state[start - 1, elements]
            if is_whole:
                return Planted("stuck, the whole state", ("stuck",), "state", start, stop)
            return Planted("stuck, one element", ("stuck",), "state", start, stop, f"state_{element}")
    return None


def copied_action(episode: Episode, random: Random) -> Planted:
    start, stop = _rows(episode, random) if random.random() < 0.5 else (0, len(episode.state))
    episode.action[start:stop] = episode.state[start:stop]
    return Planted("copied_action", ("copied_action",), "action", start, stop)


def gap(episode: Episode, random: Random) -> Planted:
    start, stop = _rows(episode, random)
    episode.state, episode.action, episode.seconds = (
        np.delete(values, slice(start, stop), axis=0) for values in (episode.state, episode.action, episode.seconds)
    )
    return Planted("gap", ("gap",), None, start - 1, start + 1)


def step_back(episode: Episode, random: Random) -> Planted:
    start, stop = _rows(episode, random)
    episode.seconds[start:] -= min(stop - start, start) / episode.fps
    return Planted("step_back", ("step_back",), None, start, start + min(stop - start, start))


def rate(episode: Episode, random: Random) -> Planted:
    episode.seconds *= random.choice([0.8, 1.1, 1.5, 2])
    return Planted("rate", ("rate",), None, 0, len(episode.state))


def idle(episode: Episode, random: Random) -> Planted:
    """A pause with a little noise, before a lively row, at which the episode is cut. Half are played backwards."""
    speed, length = np.abs(episode.state[6:] - episode.state[:-6]).max(axis=1), length_of(random, episode.fps, 2.5)
    order = slice(None, None, random.choice([-1, 1]))
    first = int(speed[order][: len(speed) // 2].argmax())
    for key in ("state", "action"):
        values = getattr(episode, key)[order][first:]
        pause = values[0] + random.normal(0, 2e-4, (length, values.shape[1]))
        setattr(episode, key, np.concatenate([pause, values])[order])
    count = len(episode.state)
    episode.seconds = np.arange(count) / episode.fps
    return Planted("idle", ("idle",), None, *((0, length) if order.step == 1 else (count - length, count)))


def constant(episode: Episode, random: Random) -> Planted:
    episode.action[:, element := _moving(episode, random)] = 0.5
    return Planted("constant", ("constant",), f"action_{element}", 0, 0)


def narrow(episode: Episode, random: Random) -> Planted:
    episode.action[:, element := _moving(episode, random)] = 0.5
    episode.action[_rows(episode, random)[0], element] = 0.6
    return Planted("narrow", ("narrow",), f"action_{element}", 0, 0)


_PLANTERS: list[Callable[[Episode, Random], Planted | None]] = [
    *(not_finite, jump, jump, stuck, stuck, copied_action, gap, step_back, rate, idle, constant, narrow),
]


def planted_copies(episode: Episode, random: Random) -> Iterator[Episode]:
    for number, plant in enumerate(_PLANTERS):
        own = {name: getattr(episode, name).copy() for name in ("state", "action", "seconds")}
        copy = replace(episode, name=f"{episode.name}-{number}", video=None, planted=[], **own)
        if fault := plant(copy, random):
            copy.planted.append(fault)
            yield copy
