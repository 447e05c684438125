"""This process's place among the ranks of a training run, and what they must agree on. It never imports torch."""

import hashlib
import os
import sys
import warnings
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from epireel.common.text import counted
from epireel.readers.cursor import loader_worker
from epireel.readers.store import Store
from epireel.schema.errors import UsageError, whole_number

_versions_seen = defaultdict[str, list[str]](list)
_made = Counter[int]()
_ALL: "weakref.WeakSet[Ranks]" = weakref.WeakSet()


class Place(NamedTuple):
    rank: int
    world_size: int


ALONE = Place(0, 1)


class Ranks:
    """Who shares some windows: as given, or else torch's default group, which may start later."""

    def __init__(self, store: Store, windows: int, rank: int | None, world_size: int | None) -> None:
        self._store, self._windows, self._has_rank = store, windows, rank is not None
        self._given = Place(
            0 if rank is None else whole_number("rank", rank, 0),
            1 if world_size is None else whole_number("world_size", world_size),
        )
        if self._given.rank >= self._given.world_size:
            raise UsageError(f"rank must be below world_size, and is {rank} of {self._given.world_size}.")
        self.given_world_size = None if rank is None and world_size is None else self._given.world_size
        if 0 < windows < self._given.world_size:
            warnings.warn(self._too_few(self._given.world_size), stacklevel=4)
        self._disagreement: str | None = None
        self._has_compared_version = False
        _made[windows] += self.given_world_size != 1
        self._name = f"{windows}/{_made[windows]}"
        """The same on each rank, if they make their datasets in the same order."""
        _ALL.add(self)
        self.check_version()

    @property
    def place(self) -> Place:
        self.check_version()
        group = _default_group()
        found = Place(group.rank(), group.size()) if group else ALONE
        if self._has_rank:
            return self._given
        if self.given_world_size in (None, found.world_size):
            return found
        if min(self._given.world_size, found.world_size) > 1:
            warnings.warn(
                f"The process group has {found.world_size} ranks, and world_size is {self._given.world_size}. Without "
                "rank, each of them reads the share of rank 0.",
                stacklevel=1,
            )
        return self._given

    def share(self, world_size: int) -> int:
        """How many windows each rank gets in an epoch."""
        if 0 < self._windows < world_size and not self.given_world_size:
            raise UsageError(self._too_few(world_size))
        return self._windows // world_size

    def _too_few(self, world_size: int) -> str:
        return (
            f"With {counted(self._windows, 'window')} for {world_size} ranks, no rank gets any. Select more episodes, "
            "use a smaller step, or give all windows to every rank with world_size=1."
        )

    def check_version(self) -> None:
        """Through the group's key-value store, so no rank waits for another. The first sets the version.

        A store is known by its path, and a copy on another machine by its first id. A run may open it again later, so
        each rank's n-th version is compared with the others' n-th.
        """
        if not self._has_compared_version and self._has_others:
            store, version = self._store, self._store.version
            for name in (store.name, *store.catalog["id"][:1].to_pylist()):
                if not self._disagreement and version not in (seen := _versions_seen[name]):
                    key = f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()}/{len(seen)}"
                    if (agreed := _first_said(key, version)) == version:
                        seen.append(version)
                    else:
                        self._disagreement = (
                            f"This rank has opened {store.name} at version {version}, and another at {agreed}, so "
                            "their windows would overlap. If it was edited meanwhile, start again, or give all ranks "
                            "one epireel.open(..., at=)."
                        )
            self._has_compared_version = True
        if self._disagreement:
            raise UsageError(self._disagreement)

    def compare_pass(self, epoch: int, is_whole: bool) -> None:
        """Say how this rank has left an epoch. To differ is no error, since a worker may read far ahead of a look."""
        if self._has_others and _first_said(f"{self._name}/{epoch}", str(is_whole)) != str(is_whole):
            warnings.warn(
                f"One rank has read epoch {epoch} of shuffled(), and another has left it early, as next(iter(loader)) "
                "does. If only some ranks have made that extra pass, their windows now overlap. Begin each epoch with "
                "shuffled.set_epoch(epoch), or write: loader = windows.loader(batch_size=...)",
                stacklevel=1,
            )

    @property
    def _has_others(self) -> bool:
        """Whether there are ranks that this process can ask. A DataLoader's worker cannot use the group."""
        return self.given_world_size != 1 and not loader_worker() and _default_group() is not None


def _first_said(key: str, value: str) -> str:
    return str(_default_group().get_group_store().compare_set(f"epireel/{key}", "", value).decode())


def _check_before_a_fork() -> None:
    """A DataLoader's worker cannot use the group, and its rank may never touch the dataset. The worker then raises."""
    for ranks in list(_ALL):
        with suppress(UsageError):
            ranks.check_version()


os.register_at_fork(before=_check_before_a_fork)


def _default_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed.group.WORLD if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def prepared_loader(dataset: object) -> Any:
    """The loader that Accelerate is running, if it is of this dataset or of Accelerate's share of it. Or else None."""
    accelerate = sys.modules.get("accelerate.state")
    if (loader := accelerate and accelerate.GradientState().active_dataloader) is None:
        return None
    return loader if getattr(loader.dataset, "dataset", loader.dataset) is dataset else None


def cores_of_rank() -> int:
    """Its share of the machine, unless it is bound to fewer. Unless torchrun says otherwise, each GPU has one rank."""
    ranks, neighbours = os.environ.get("LOCAL_WORLD_SIZE", ""), 1
    if ranks.isdecimal():
        neighbours = int(ranks)
    elif group := _default_group():
        gpus = torch.cuda.device_count() if (torch := sys.modules.get("torch")) else 0
        neighbours = min(group.size(), gpus or group.size())
    import loky  # it also knows a container's limit

    return max(1, min(int(loky.cpu_count()), (os.cpu_count() or 1) // max(neighbours, 1)))
