"""Version 2.1, as openpi and GR00T read it: each episode has its own files, and the lists are JSON lines."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from epireel.export import layout
from epireel.export.features import Declared, Form
from epireel.export.layout import Exported, Layout
from epireel.export.modality import modality_of
from epireel.export.statistics import Figures
from epireel.export.tasks import Tasks

_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_ONLY_IN_VERSION_3 = ("data_files_size_in_mb", "video_files_size_in_mb", "storage_format")


def _place(episode: int) -> dict[str, int]:
    return {"episode_chunk": episode // layout.FILES_A_FOLDER, "episode_index": episode}


class Version2(Layout):
    def video_path(self, key: str, episode: int) -> Path:
        return self.root / _VIDEO_PATH.format(video_key=key, **_place(episode))

    def add(self, episode: Exported) -> None:
        (path := self.root / _DATA_PATH.format(**_place(episode.number))).parent.mkdir(parents=True, exist_ok=True)
        # This loader takes the columns' types from the file, and not from meta/info.json.
        images = {key: {"_type": "Image"} for key, c in self.plan.features.cameras.items() if c.form is not Form.VIDEO}
        types = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
        pq.write_table(episode.table().replace_schema_metadata(types), path)
        self._append("episodes", [episode.entry()])
        self._append("episodes_stats", [{"episode_index": episode.number, "stats": self._loadable(episode.figures)}])

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.root / "meta" / f"{name}.jsonl").open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def _loadable(self, figures: dict[str, Figures]) -> dict[str, Figures]:
        """The loader wants three channels under every key with `image` in it, and NaN would spoil its pooling."""
        cameras, kept = self.plan.features.cameras, {}
        for key, each in figures.items():
            if key in cameras:
                kept[key] = {name: v if name == "count" else v * (3 // len(v)) for name, v in each.items()}
            elif "image" not in key and np.isfinite(each["mean"]).all():
                kept[key] = each
        return kept

    def finish(self, info: dict[str, Any], figures: dict[str, Figures], tasks: Tasks) -> None:
        self._append("tasks", [{"task_index": index, "task": text} for index, text in enumerate(tasks.texts)])
        videos = [key for key, camera in self.plan.features.cameras.items() if camera.form is Form.VIDEO]
        info = {name: value for name, value in info.items() if name not in _ONLY_IN_VERSION_3} | {
            "codebase_version": "v2.1",
            "total_videos": info["total_episodes"] * len(videos),
            "total_chunks": -(-info["total_episodes"] // layout.FILES_A_FOLDER),
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if videos else None,
            "features": info["features"] | {key: self._for_groot(key, info["features"][key]) for key in videos},
        }
        # Only GR00T reads meta/stats.json. It slices every figure like the vector, and fails on a count.
        stats = {key: {name: v for name, v in each.items() if name != "count"} for key, each in figures.items()}
        self.write_json(stats=stats, info=info, modality=modality_of(self.plan))

    def _for_groot(self, key: str, declared: Declared) -> Declared:
        """GR00T needs a video's sides by name, its channels and its rate, which an import may have lacked."""
        sides = ["height", "width"]
        is_channel_last = tuple(declared["shape"][:2]) == self.plan.features.cameras[key].key.shape[:2]
        names = declared.get("names") or ([*sides, "channels"] if is_channel_last else ["channels", *sides])
        details = declared.get("info") or declared.get("video_info") or {}
        facts = {"video.fps": self.plan.fps, "video.channels": 3}
        facts |= details if isinstance(details, dict) else {}
        # Where the last name is in the singular, it looks for the rate under the older member.
        return declared | {"names": names, "info": facts} | ({"video_info": facts} if "channel" in names else {})
