"""`make demo`: sample recordings, a store, some windows, and a replay to a stand-in server."""

import shutil
import subprocess
import sys
from pathlib import Path

import epireel

EPIREEL = [sys.executable, "-m", "epireel"]


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def main(folder: Path) -> None:
    recordings, path, mark = folder / "recordings", folder / "store", folder / ".made-by-the-demo"
    if mark.exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} holds other things. Move it away first.")
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()

    step("Write sample recordings of karma, React and PH2D")
    subprocess.run([*EPIREEL, "sample", recordings], check=True)

    step("Convert them")
    print(epireel.convert(recordings, path))
    epireel.label(path, episodes="karma/*", outcome="failure")
    subprocess.run([*EPIREEL, "info", path], check=True)

    step("Read windows")
    store = epireel.open(path)
    windows = store.select(source="react").windows(16, keys=["view_middle", "tactile_left", "depth_middle", "state"])
    print(windows)
    for name, value in windows[0].items():
        print(f"  {name}: {f'{value.dtype} {value.shape}' if hasattr(value, 'shape') else value}")
    print(f"One shuffled epoch gave {sum(1 for _ in windows.shuffled(seed=0))} windows.")

    step("Replay the failed rollouts to `epireel serve`")
    with subprocess.Popen([*EPIREEL, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            print(greeting := server.stdout.readline().strip(), flush=True)
            print(epireel.replay(store.select(outcome="failure"), greeting.split()[2]))
        finally:
            server.terminate()

    step(f"The store is in {path}. Try:")
    print(f"  {Path(sys.executable).with_name('epireel')} report {path} --out {folder / 'report'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
