"""The options that shape an episode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from epireel.schema import limits
from epireel.schema.errors import UsageError

PROFILES = ("exact", "seek", "raw")


@dataclass(frozen=True)
class Options:
    profile: str = "exact"
    resize: tuple[int, int] | None = None
    of_sources: Mapping[str, Any] = field(default_factory=dict)
    """The values of those that sources declare."""

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise UsageError(f"profile must be one of {', '.join(PROFILES)}, not {self.profile!r}.")
        if self.resize is not None:
            object.__setattr__(self, "resize", limits.picture_size("resize", self.resize))
            if self.profile == "exact":
                raise UsageError("Resized pictures are not exact. Use --resize with --profile seek or raw.")

    def recorded(self) -> dict[str, Any]:
        return {"profile": self.profile, "resize": self.resize, **self.of_sources}

    @classmethod
    def from_recorded(cls, recorded: dict[str, Any]) -> Self:
        of_sources = dict(recorded)
        return cls(of_sources.pop("profile", cls.profile), of_sources.pop("resize", None), of_sources)
