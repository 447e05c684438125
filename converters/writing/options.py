"""The options that shape an episode."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from ...schema import limits
from ...schema.errors import UsageError, whole_number

PROFILES = ("exact", "seek", "raw")
ALIGNMENTS = ("time", "index")


@dataclass(frozen=True)
class Options:
    profile: str = "exact"
    resize: tuple[int, int] | None = None
    align: str = "time"
    tactile_latency: int | str = "auto"
    force_latency: bool = False
    salvage: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("profile", PROFILES), ("align", ALIGNMENTS)):
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.tactile_latency != "auto":
            object.__setattr__(self, "tactile_latency", whole_number("tactile_latency", self.tactile_latency, 0))
        if self.resize is not None:
            object.__setattr__(self, "resize", limits.picture_size("resize", self.resize))
            if self.profile == "exact":
                raise UsageError("Resized pictures are not exact. Use --resize with --profile seek or raw.")

    def recorded(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_recorded(cls, recorded: dict[str, Any]) -> Self:
        return cls(**{field.name: recorded[field.name] for field in fields(cls) if field.name in recorded})
