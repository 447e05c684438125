"""Many episodes, object stores, and more workers."""

import os
import statistics
from pathlib import Path
from unittest import mock

import av
import pyarrow as pa

import epireel
from epireel.schema import columns, layout
from epireel.schema.snapshot import Marker
from support import objectstore
from support.cluster import ray_cluster

from .footage import CAMERAS, EPISODE_ROWS, EPISODES
from .measure import EPIREEL, Bench, one_core, probe, run
from .subjects import karma


def many_episodes(bench: Bench) -> None:
    source, store = bench.footage.small(10_000), bench.scratch("many")
    first = run(*EPIREEL, "convert", source, "--out", store).wall
    again = bench.medians({"again": lambda: run(*EPIREEL, "convert", source, "--out", store).wall})["again"]
    bench.tell(
        "10,000 episodes: first convert / one with nothing to do", first / again, f"{first:.0f} s, {again:.2f} s", 20
    )
    larger = _catalog_repeated(store, bench.scratch("larger"), 10)
    times = bench.medians(
        {path.name: lambda path=path: probe("open_and_count", path)["wall"] for path in (store, larger)}
    )
    peaks = [probe("open_and_count", path)["peak"] for path in (store, larger)]
    bench.tell("10,000 episodes: import, open, select, len(windows), s", times["many"], most=1)
    bench.tell("the same, peak MB", peaks[0], most=200)
    bench.tell("100,000 / 10,000 episodes, time", times["larger"] / times["many"], f"{times['larger']:.2f} s", most=12)
    bench.tell("100,000 / 10,000 episodes, memory", peaks[1] / peaks[0], f"{peaks[1]:.0f} MB", most=12)
    added = run(*EPIREEL, "convert", bench.footage.ph2d(), "--out", store)
    bench.tell("adding one episode to the 10,000, s", added.wall)


def _catalog_repeated(store: Path, out: Path, times: int) -> Path:
    """A catalog alone, which also shows that nothing else is read."""
    table = epireel.open(store).catalog
    copies = []
    for number in range(times):
        copy = table
        for name in ("id", "recording", "fingerprint", "stamp", "record", "arrays", "table"):
            texts = pa.array([f"{number}{text}" for text in table[name].to_pylist()])
            copy = copy.set_column(table.schema.get_field_index(name), name, texts)
        copies.append(copy)
    out.mkdir(parents=True)
    (out / layout.CATALOG).write_bytes(data := columns.encode_table(pa.concat_tables(copies)))
    (out / layout.MARKER).write_bytes(Marker(catalog=layout.checksum(data)).encode())
    return out


def object_store(bench: Bench) -> None:
    with objectstore.s3_server(bench.scratch("s3")) as port:
        for profile in ("exact", "seek"):
            objectstore.client(port).put(
                str(karma(bench).store(profile)), f"{objectstore.BUCKET}/{profile}", recursive=True
            )
        with objectstore.proxy(port) as proxy, mock.patch.dict(os.environ, objectstore.environment(proxy.port)):
            _tell_requests(bench, proxy.seen)
        with objectstore.delayed(port, 0.02) as far, mock.patch.dict(os.environ, objectstore.environment(far)):
            for profile in ("exact", "seek"):
                _tell_rate(bench, profile)


def _tell_rate(bench: Bench, profile: str) -> None:
    """The server shares the cores, which lowers the rate. The reader's own CPU time is free of that."""
    places = {"local": karma(bench).store(profile), "s3": f"s3://{objectstore.BUCKET}/{profile}"}
    rounds = [{name: probe("epoch", at, 1, 0) for name, at in places.items()} for _ in range(bench.rounds)]
    wall, cpu = (
        {name: statistics.median(each[name][kind] for each in rounds) for name in places} for kind in ("wall", "cpu")
    )
    detail = f"{1 / wall['s3']:.0f}, {1 / wall['local']:.0f} rows/s"
    bench.tell(f"shuffled {profile} from S3 at +20 ms / local rate", wall["local"] / wall["s3"], detail, 0.9)
    bench.tell(f"shuffled {profile} from S3 / local, the reader's CPU time", cpu["s3"] / cpu["local"])


def _tell_requests(bench: Bench, seen: list[tuple[str, str, int]]) -> None:
    def chunk_reads(*windows: int) -> list[int]:
        seen.clear()
        probe("one_window", f"s3://{objectstore.BUCKET}/exact", *windows)
        return [size for _, path, size in seen if "/c." in path]

    cold = chunk_reads(700)
    others = len(seen) - len(cold)
    bench.tell(
        "S3 requests a stream, cold", len(cold) / 3, f"and {others} for the marker, catalog, record and table", most=2
    )
    bench.tell("S3 requests a stream, index cached", (len(chunk_reads(700, 100)) - len(cold)) / 3, most=1)
    episode = min(bench.footage.karma("karma-2", 2, EPISODE_ROWS).glob("*/episode_*"))
    needed = sum(_gop_bytes(episode / f"camera_{camera}-images-rgb.mp4", range(700, 716)) for camera in CAMERAS)
    bench.tell("S3 bytes, cold / bytes of the GOPs needed", sum(cold) / needed, most=2)


def _gop_bytes(path: Path, frames: range) -> int:
    with av.open(str(path)) as container:
        gop, packets = 0, []
        for packet in container.demux(video=0):
            packets.append((gop := gop + packet.is_keyframe, packet.size))
    wanted = {packets[frame][0] for frame in frames}
    return sum(size for number, size in packets if number in wanted)


def workers(bench: Bench) -> None:
    source = bench.footage.karma("karma", EPISODES, EPISODE_ROWS)

    def wall(*flags: object) -> float:
        return bench.convert(source, "ours", "--profile", "seek", *flags).wall

    def alone() -> float:
        with one_core():
            return wall("--workers", 1)

    def on_ray() -> float:
        with ray_cluster() as (address, environment, _), mock.patch.dict(os.environ, environment):
            return wall("--executor", "ray", "--ray-address", address)

    times = bench.medians({"one": alone, "processes": lambda: wall("--workers", 2), "Ray": on_ray})
    for name in ("processes", "Ray"):
        detail = f"{times[name]:.1f} s, {times['one']:.1f} s"
        bench.tell(f"seek, 2 workers / 1 on one core, {name}", times["one"] / times[name], detail, 1.7)
