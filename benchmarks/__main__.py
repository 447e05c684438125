import argparse
import compileall
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY / "tests"))  # for its servers, and its loading of the reference scripts


def main() -> None:
    from support.shared import SHARED

    from . import (
        bags,
        converting,
        exporting,
        history,
        importing,
        learning,
        mapping,
        plot,
        quality,
        reading,
        recording,
        replaying,
        rlds,
        scale,
        touch,
        viewing,
    )
    from .checking import cost, faults, lags
    from .footage import Footage
    from .measure import Bench

    def tactile(bench: Bench) -> None:
        touch.contact_masks(bench, options.tactile_video)

    def training(bench: Bench) -> None:
        reading.training(bench, options.device)

    def planted_faults(bench: Bench) -> None:
        faults.faults(bench, int(not options.tuning_half), options.tactile_video)

    def real_datasets(bench: Bench) -> None:
        if options.real_datasets:
            faults.real_datasets(bench, options.real_datasets)

    def planted_shifts(bench: Bench) -> None:
        lags.lags(bench, int(not options.tuning_half))

    parts = [
        *(converting.startup, converting.copying, converting.against_lerobot, importing.importing),
        *(mapping.mapping, mapping.inspecting, bags.bags, rlds.rlds, recording.recording, exporting.exporting),
        *(reading.same_packets, reading.training_copy, reading.seeking, reading.long_gops, reading.shuffling),
        *(reading.batches, reading.many_threads, training),
        *(reading.collating, reading.react, quality.karma_quality, quality.react_quality, replaying.replay),
        *(learning.learning, scale.many_episodes, history.history, scale.object_store, scale.workers, tactile),
        *(planted_faults, real_datasets, planted_shifts, cost.cost, viewing.viewer, viewing.report),
    ]
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="See docs/reference/performance.md.")
    parser.add_argument(
        "--clip", type=Path, default=SHARED / "footage" / "robot_wrist_640x480_av1.mp4", help="any video"
    )
    parser.add_argument(
        "--lerobot-dataset", type=Path, default=SHARED / "real" / "g1-v2.1", metavar="DIR", help="of version 2.1"
    )
    parser.add_argument(
        "--real-datasets", type=Path, metavar="DIR", help="a folder of LeRobot datasets, for the checks"
    )
    parser.add_argument("--tactile-video", type=Path, nargs="*", default=[], help="of a gel that starts at rest")
    parser.add_argument(
        "--tuning-half", action="store_true", help="plant in the episodes that the checks were tuned on"
    )
    parser.add_argument("--device", default="cuda", help="for the part `training`")
    parser.add_argument("--only", nargs="*", choices=[part.__name__ for part in parts])
    parser.add_argument("--rounds", type=int, default=3, help="but one that takes over a minute is not repeated")
    parser.add_argument("--keep-stores", action="store_true", help="read the stores of the run before")
    parser.add_argument("--plot", type=Path, help="draw the latest results to this file")
    options = parser.parse_args()
    if not options.clip.is_file():
        parser.error(f"{options.clip} is missing. Name a video with --clip.")
    for package in ("epireel", "schema", "converters", "readers"):
        compileall.compile_dir(REPOSITORY / package, quiet=1)
    footage = Footage(options.clip, REPOSITORY / "build" / "bench" / options.clip.stem)
    bench = Bench(footage, options.lerobot_dataset, options.rounds)
    if not options.keep_stores:
        shutil.rmtree(bench.footage.root / "stores", ignore_errors=True)
    os.environ["XDG_CACHE_HOME"] = str(bench.footage.root / "stores" / "cache")
    saved = bench.footage.root / "results.json"
    saved.parent.mkdir(parents=True, exist_ok=True)

    def results() -> dict[str, Any]:
        return (json.loads(saved.read_text()) if saved.exists() else {}) | bench.results

    for part in parts:
        if options.only is None or part.__name__ in options.only:
            print(f"\n{part.__name__}", flush=True)
            began = time.monotonic()
            part(bench)
            print(f"({time.monotonic() - began:.0f} s)")
            saved.write_text(json.dumps(results(), indent=1))
    if options.plot:
        plot.draw(results(), options.plot)


main()
