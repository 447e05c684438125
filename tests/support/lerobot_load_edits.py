"""Run by LeRobot's own Python: ROOT... Prints a line of JSON for each: its values, and the subtasks it finds."""

import json
import sys
from collections import defaultdict

import torch
from lerobot.datasets.language_render import active_at, render_sample
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.recipe import MessageTurn, TrainingRecipe
from lerobot.utils.collate import lerobot_collate_fn

import epireel.integrations.lerobot  # noqa: F401

RECIPE = TrainingRecipe(
    messages=[
        MessageTurn(role="user", content="${task}", stream="high_level"),
        MessageTurn(role="assistant", content="${subtask}", stream="high_level", target=True),
    ]
)

for root in sys.argv[1:]:
    dataset, loaded = LeRobotDataset("local/any", root, video_backend="pyav"), defaultdict(list)
    for batch in torch.utils.data.DataLoader(dataset, 5, collate_fn=lerobot_collate_fn):
        for key in batch.keys() - set(dataset.meta.camera_keys):
            loaded[key] += batch[key].tolist() if isinstance(batch[key], torch.Tensor) else batch[key]
    for entries, time, task in zip(loaded["language_persistent"], loaded["timestamp"], loaded["task"], strict=True):
        loaded["active"].append((active_at(time, persistent=entries, style="subtask") or {"content": ""})["content"])
        sample = render_sample(recipe=RECIPE, persistent=entries, events=[], t=time, sample_idx=0, default_task=task)
        loaded["rendered"].append(sample["messages_rendered"][-1]["content"])
    print(json.dumps(loaded | {"episodes": dataset.episodes}))
