"""Scaling values by their statistics, and back. Tensors are handled through their methods, without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.readers.training.statistics import is_statistics
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.spans import Array

_METHODS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
_LEAST_SPREAD, _LEAST_SHARE = 1e-8, 1e-7
"""A spread below this, or below this share of the centre, is only the rounding of float32."""


class Normalizer:
    """Scales values by the statistics of `Store.stats`. Unlike the other classes, you construct this one.

        normalize = epireel.Normalizer({"state": train.stats("state"), "action": train.stats("action")}, "quantile")
        windows = train.windows(16, transform=normalize)

    Call it with a sample or a batch, of NumPy arrays or torch tensors. It gives a new one, in which the keys that it
    knows are float32, or float64 if they were. Made from the statistics of one key, it takes an array in place of a
    sample. Elements that never vary are only shifted. NaN stays NaN. The zeros of `pad_to` and `optional`, and of
    elements that a robot lacks, stay zeros. Where the statistics are relative to the state, it first subtracts the
    sample's state. It can be pickled.

    Args:
        stats: for each key of a sample, its statistics; or those of one key.
        method: "mean_std" gives mean 0 and deviation 1. "min_max" maps the range to [-1, 1], and "quantile" maps q01
            and q99 there, without clipping; where those are equal, it uses the range. Or a mapping with one of these
            for each key.
        by: the key of a sample that says which statistics apply, where they were made with `by`.
        state_row: for relative statistics and a state of several rows, which of them is the window's first.

    Raises:
        UsageError: an argument is wrong, or in a call, values do not fit their statistics.
    """

    def __init__(
        self,
        stats: Mapping[Any, Any],
        method: str | Mapping[str, str] = "mean_std",
        *,
        by: str | None = None,
        state_row: int | None = None,
    ) -> None:
        self._takes_arrays, self._by, self._state_row = is_statistics(stats), by, state_row
        if not isinstance(stats, Mapping) or not stats or not isinstance(state_row, int | None):
            raise UsageError('Normalizer takes statistics, as in {"state": store.stats("state")}. state_row is an int.')
        self._scalings: dict[str, dict[Any, _Scaling]] = {}
        for key, given in ({"values": stats} if self._takes_arrays else stats).items():
            groups = {None: given} if is_statistics(given) else given if by and isinstance(given, Mapping) else {}
            if not groups or not all(map(is_statistics, groups.values())) or (by and self._takes_arrays):
                raise UsageError(
                    f"{key!r} needs what store.stats() gave. Statistics that were made with by= need the same by= "
                    'here, and their key\'s name: Normalizer({"state": stats}, by="source").'
                )
            chosen = method.get(key) if isinstance(method, Mapping) else method
            if not isinstance(chosen, str) or chosen not in _METHODS:
                raise UsageError(f"The method for {key} must be one of {', '.join(_METHODS)}, not {chosen!r}.")
            # In a sample, a null text reads as "".
            self._scalings[key] = {
                "" if value is None and groups is given else value: _Scaling.of(key, own, chosen)
                for value, own in groups.items()
            }

    def __call__(self, values: Any) -> Any:
        return self._applied(values, is_inverse=False)

    def inverse(self, values: Any) -> Any:
        """Undo a call, as for a policy's output.

            action = normalize.inverse({"action": predicted, "state": batch["state"]})["action"]

        Args:
            values: as a call gives them. Relative actions also need their normalised state.

        Returns:
            The same in the original units, and absolute again.

        Raises:
            UsageError: the values do not fit their statistics.
        """
        return self._applied(values, is_inverse=True)

    def _applied(self, given: Any, is_inverse: bool) -> Any:
        if isinstance(given, Mapping) == self._takes_arrays:
            wanted = "an array" if self._takes_arrays else f"a sample with {' or '.join(self._scalings)}"
            raise UsageError(f'This Normalizer takes {wanted}. Normalizer({{"state": stats}}) is for samples.')
        sample = {"values": given} if self._takes_arrays else given
        keys = [key for key in self._scalings if key in sample]
        if not keys:
            raise UnknownKeyError(f"The sample has none of {', '.join(self._scalings)}. It has {', '.join(sample)}.")
        result = dict(sample)
        # The inverse needs the state in its own units first.
        for key in sorted(keys, key=lambda key: any(each.pairs for each in self._scalings[key].values())):
            values, mask, parts = _floats(sample[key]), sample.get(f"{key}_mask"), []
            for scaling, rows in self._groups(key, sample):
                if mask is not None and mask[rows][..., scaling.width :].any():
                    raise UsageError(f"This {key} has more than the {scaling.width} elements of its statistics.")
                own = values[rows]
                origin = self._origin(key, scaling, result if is_inverse else sample, rows, own.shape)
                parts.append((rows, scaling.applied(key, own, origin, is_inverse)))
            result[key] = parts[0][1] if len(parts) == 1 else _joined(values, parts)
            if (present := sample.get(f"{key}_present")) is not None:
                result[key][present == 0] = 0
            is_vector = all(each.can_be_padded for each in self._scalings[key].values())
            if mask is not None and is_vector and (len(np.shape(mask)) < values.ndim or key in ("state", "action")):
                result[key] = _masked(result[key], mask)
        return result["values"] if self._takes_arrays else result

    def _groups(self, key: str, sample: Mapping[str, Any]) -> list[tuple["_Scaling", Any]]:
        """Each scaling that applies, and its part of the batch."""
        scalings = self._scalings[key]
        if None in scalings:
            return [(scalings[None], ...)]
        if self._by is None or self._by not in sample:
            raise UnknownKeyError(f"The sample has no {self._by!r} to choose statistics by. Add it to keys=.")
        given = sample[self._by].tolist() if hasattr(sample[self._by], "tolist") else sample[self._by]
        values = given if isinstance(given, list | tuple) else [given]
        if unknown := [value for value in values if value not in scalings]:
            known = suggest(str(unknown[0]), map(str, scalings))
            raise UnknownKeyError(f"There are no statistics of {key} for the {self._by} {unknown[0]!r}. {known}")
        if len(distinct := set(values)) == 1:
            return [(scalings[values[0]], ...)]
        for name in {key, *(scalings[value].relative_to for value in distinct)} & sample.keys():
            if tuple(np.shape(sample[name])[:1]) != (len(values),):
                raise UsageError(f"{name} has shape {tuple(np.shape(sample[name]))}, in a batch of {len(values)}.")
        return [(scalings[value], [row for row, each in enumerate(values) if each == value]) for value in distinct]

    def _origin(self, key: str, scaling: "_Scaling", sample: Mapping[str, Any], rows: Any, shape: Any) -> Any:
        """What to subtract from values of this shape."""
        if not scaling.pairs:
            return None
        if scaling.relative_to not in sample or scaling.relative_to == key:
            raise UsageError(
                f"The statistics of {key} are relative to {scaling.relative_to}, so a Normalizer needs samples that "
                "hold both, under different names."
            )
        state, axes = _floats(sample[scaling.relative_to])[rows], len(shape)
        given, others = tuple(state.shape), [other for _, other in scaling.pairs]
        if not given or given[-1] <= max(others):
            raise UsageError(f"{scaling.relative_to} has shape {given}, but needs at least {max(others) + 1} elements.")
        if state.ndim < axes or state.ndim == 1:
            state = state[..., None, :] if axes > 1 else state
        elif self._state_row is not None and -state.shape[-2] <= self._state_row < state.shape[-2]:
            state = state[..., [self._state_row], :]
        elif state.shape[-2] > 1:
            raise UsageError(
                f"{scaling.relative_to} has {state.shape[-2]} rows. Say which is the window's first with state_row=."
            )
        leading = zip(reversed(state.shape[:-1]), reversed(shape[:-1]), strict=False)
        if state.ndim > axes or any(size not in (1, wanted) for size, wanted in leading):
            raise UsageError(
                f"{key} has shape {tuple(shape)}, which does not fit {scaling.relative_to} of shape {given}."
            )
        return state[..., others]

    def __repr__(self) -> str:
        return f"<Normalizer of {', '.join(self._scalings)}{f' by {self._by}' if self._by else ''}>"


@dataclass(frozen=True)
class _Scaling:
    centre: Array
    spread: Array
    can_be_padded: bool
    relative_to: str
    pairs: list[list[int]]

    @classmethod
    def of(cls, key: str, stats: Mapping[str, Any], method: str) -> "_Scaling":
        if lacking := [name for name in _METHODS[method] if name not in stats]:
            raise UsageError(f"The statistics of {key} lack {lacking[0]}, which {method} needs.")
        first, second = (np.asarray(stats[name], np.float64) for name in _METHODS[method])
        centre, spread = (first, second) if method == "mean_std" else ((first + second) / 2, (second - first) / 2)
        varies = spread > np.maximum(_LEAST_SPREAD, _LEAST_SHARE * np.abs(centre))
        centre, spread = np.where(np.isfinite(centre), centre, 0), np.where(varies & np.isfinite(spread), spread, 1)
        if method == "quantile" and {"min", "max"} <= set(stats):
            whole = cls.of(key, stats, "min_max")  # for what moves in under 2% of rows, as a gripper may
            centre, spread = np.where(varies, centre, whole.centre), np.where(varies, spread, whole.spread)
        chunk = stats.get("chunk", {})
        is_vector = centre.ndim == (1 if chunk.get("pooled", True) else 2) and "sample" not in stats
        return cls(centre, spread, is_vector, chunk.get("relative_to") or "", chunk.get("dims", []))

    @property
    def width(self) -> int:
        return int(self.centre.shape[-1]) if self.centre.ndim else 1

    def applied(self, key: str, values: Any, origin: Any, is_inverse: bool) -> Any:
        shape = tuple(values.shape[max(values.ndim - self.centre.ndim, 0) :])
        centre, spread = self.centre, self.spread
        if self.can_be_padded and shape and shape[-1] > self.width:
            zeros = np.zeros((*centre.shape[:-1], shape[-1] - self.width))
            centre, spread = np.concatenate([centre, zeros], -1), np.concatenate([spread, zeros + 1], -1)
        if shape != centre.shape:
            raise UsageError(f"{key} has shape {tuple(values.shape)}, and its statistics {self.centre.shape}.")
        centre, spread, mine = _like(values, centre), _like(values, spread), [number for number, _ in self.pairs]
        if is_inverse:
            values = values * spread + centre
            if mine:
                values[..., mine] += _like(values, origin)
            return values
        if mine:
            values = values + 0  # copies an array or a tensor
            values[..., mine] -= _like(values, origin)
        return (values - centre) / spread


def _is_tensor(values: Any) -> bool:
    return hasattr(values, "new_tensor")


def _floats(values: Any) -> Any:
    if _is_tensor(values):
        return values if values.is_floating_point() and values.element_size() == 8 else values.float()
    values = np.asarray(values)
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


def _like(values: Any, other: Any) -> Any:
    """`other` in the type of `values`, and on its device."""
    if _is_tensor(values):
        return other.to(values) if _is_tensor(other) else values.new_tensor(other)
    return np.asarray(other, values.dtype)


def _masked(values: Any, mask: Any) -> Any:
    """0 where the mask is false. It has no time axis, and may be wider than a policy's output."""
    lacks = _like(values, mask)[..., : values.shape[-1]] == 0
    lacks = lacks[..., None, :] if lacks.ndim < values.ndim else lacks
    return values.masked_fill(lacks, 0) if _is_tensor(values) else np.where(lacks, values.dtype.type(0), values)


def _joined(values: Any, parts: list[tuple[Any, Any]]) -> Any:
    whole = values + 0
    for rows, part in parts:
        whole[rows] = part
    return whole
