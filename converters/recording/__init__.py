"""`epireel.recorder`: episodes from a control loop, row by row. Each step runs beside the one before.

1. `episode` checks a row in the caller's thread, and `journal` copies it.
2. The journal's thread appends it to the episode's `folder` in the store. From here on, a kill cannot lose it.
3. The `worker` process encodes each second of frames (`segments`). If it falls behind, frames wait on disk.
4. `commit` gives the folder to the one writer: in the worker, or after a kill in whoever writes next.
"""
