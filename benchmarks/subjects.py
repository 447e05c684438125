"""What the reading benchmarks read: the same episodes as stores of each kind, and as each peer's dataset."""

from dataclasses import dataclass
from pathlib import Path

from . import peers
from .footage import EPISODE_ROWS, EPISODES
from .lerobot_datasets import real_dataset
from .measure import Bench

SIDE = 224


@dataclass
class Subject:
    """Each thing is made when it is first asked for."""

    bench: Bench
    name: str
    folder: str
    recordings: Path
    cameras: int
    episodes_to_shrink: int

    def store(self, profile: str = "exact", is_small: bool = False) -> Path:
        flags = ["--profile", profile, *(["--resize", f"{SIDE}x{SIDE}"] if is_small else [])]
        return self.bench.store(self.recordings, f"{self.folder}-{profile}{'-small' if is_small else ''}", flags)

    def lerobot(self) -> Path:
        if self.name == "karma":
            return peers.karma_dataset(self.bench)
        return peers.upgraded(self.bench, self.folder, self.recordings)

    def imported(self) -> Path:
        """A store of the very packets of LeRobot's dataset."""
        return self.bench.store(self.lerobot(), "karma-imported") if self.name == "karma" else self.store()

    def peers(self) -> dict[str, Path]:
        found = {"LeRobot": self.lerobot()} if peers.HAS_LEROBOT else {}
        if peers.HAS_LANCE_CONVERTER:
            found["Lance"] = peers.as_lance(self.bench, self.folder, self.lerobot())
        return found

    def small_peers(self) -> dict[str, Path]:
        if not peers.HAS_LEROBOT:
            return {}
        small = peers.shrunk(self.bench, self.folder, self.lerobot(), self.episodes_to_shrink, SIDE)
        found = {"small LeRobot": small}
        if peers.HAS_LANCE_CONVERTER:
            found["small Lance"] = peers.as_lance(self.bench, f"{self.folder}-{SIDE}", small)
        return found


def karma(bench: Bench) -> Subject:
    return Subject(bench, "karma", "karma", bench.footage.karma("karma", EPISODES, EPISODE_ROWS), 3, 2)


def real(bench: Bench) -> Subject:
    _, folder, whole = real_dataset(bench)
    return Subject(bench, "real", folder, whole, 1, 6)
