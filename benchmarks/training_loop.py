"""A ResNet-18 on three cameras, fed by our loader or by LeRobot's. It runs in LeRobot's environment.

Each step ends by waiting for the device, so the time that the loop then waits for a batch is the device's idle time.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torchvision
from lerobot_peer import KEYS, open_dataset
from torch.utils.data import DataLoader

import epireel

_SIDE, _WARM_UP = 224, 10
_Batch = tuple[list[Any], Any]
"""Each camera's pictures as uint8 with the channels first, and the actions."""


def _ours(store: str, size: int, device: str) -> Iterator[_Batch]:
    cameras = [f"camera_{name}" for name in KEYS]
    loader = epireel.open(store).windows(1, keys=[*cameras, "action"], valid_actions=True).loader(size, device=device)
    while True:
        for batch in loader:
            yield [batch[name][:, 0].permute(0, 3, 1, 2) for name in cameras], batch["action"][:, 0]


def _lerobots(root: str, size: int, device: str) -> Iterator[_Batch]:
    options = {"multiprocessing_context": "spawn", "persistent_workers": True, "pin_memory": device != "cpu"}
    loader = DataLoader(open_dataset(root, 1), size, shuffle=True, num_workers=len(os.sched_getaffinity(0)), **options)
    while True:
        for batch in loader:
            moved = [batch[key].to(device, non_blocking=True) for key in (*KEYS.values(), "action")]
            yield moved[:-1], moved[-1]


def train(batches: Iterator[_Batch], steps: int, device: str) -> dict[str, float]:
    """Wall seconds a step, and the share of them that the device waited."""
    model = torchvision.models.resnet18(num_classes=14).to(device, memory_format=torch.channels_last)
    optimizer, waited = torch.optim.SGD(model.parameters(), 1e-4), 0.0
    for step in range(-min(_WARM_UP, steps), steps):
        if step == 0:
            began, waited = time.perf_counter(), 0.0
        asked = time.perf_counter()
        cameras, actions = next(batches)
        waited += time.perf_counter() - asked
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=device != "cpu"):
            pictures = torch.nn.functional.interpolate(torch.cat(cameras) / 255, (_SIDE, _SIDE), mode="bilinear")
            loss = (model(pictures).view(len(cameras), *actions.shape).mean(0) - actions).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
    passed = time.perf_counter() - began
    return {"step": passed / steps, "waiting": waited / passed}


if __name__ == "__main__":
    kind, root, size, steps, device = sys.argv[1:]
    print(json.dumps(train((_ours if kind == "epireel" else _lerobots)(root, int(size), device), int(steps), device)))
