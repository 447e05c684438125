"""Train a tiny policy on karma, React and PH2D at once: `python examples/train_all_sources.py demo/store`."""

import sys
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import epireel

WIDTH, HORIZON, BATCH = 128, 16, 32


def windows_of(store: epireel.Store) -> epireel.Windows:
    """Two past pictures, touch where there is any, the state, and sixteen future actions where there are any."""
    return store.windows(
        1,
        keys={
            "image": ["camera_top", "view_middle", "image_left"],
            "touch": "tactile_left",
            "state": "state",
            "action": "action",
        },
        offsets={"image": [-1, 0], "action": range(HORIZON)},
        optional=["touch", "action"],
        pad_to={"state": WIDTH, "action": WIDTH},
        size=(32, 32),
    )


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(9, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 64))
        self.head = nn.Sequential(nn.Linear(64 + WIDTH + 1, 128), nn.ReLU(), nn.Linear(128, HORIZON * WIDTH))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        pictures = torch.cat([batch["image"], batch["touch"]], dim=1).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
        features = [self.eye(pictures), batch["state"][:, 0], batch["touch_present"][:, None].float()]
        return self.head(torch.cat(features, dim=1)).unflatten(1, (HORIZON, WIDTH))


def loss_of(policy: Policy, batch: dict[str, Any]) -> torch.Tensor:
    is_real = (batch["action_valid"] & ~batch["action_is_pad"])[:, :, None] & batch["action_mask"][:, None, :]
    errors = (policy(batch) - batch["action"].nan_to_num()) ** 2
    return (errors * is_real).sum() / is_real.sum().clamp(min=1)


def main(path: str) -> None:
    torch.manual_seed(0)
    shares = {"karma": 0.5, "react": 0.2, "ph2d": 0.3}
    shuffled = windows_of(epireel.open(path)).shuffled(seed=0, batch_size=BATCH, weights=shares)
    loader = DataLoader(shuffled, BATCH, num_workers=2, persistent_workers=True)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for epoch in range(3):
        shuffled.set_epoch(epoch)
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            (loss := loss_of(policy, batch)).backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: {len(losses)} batches, loss {sum(losses) / len(losses):.5f}")


if __name__ == "__main__":
    main(sys.argv[1])
