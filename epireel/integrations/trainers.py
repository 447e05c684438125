"""The answers that `shuffled()` needs about trainers, each from the module that knows. No trainer is imported."""

from epireel.integrations import accelerate, lightning
from epireel.integrations.callers import caller
from epireel.readers.training.epochs import Epochs


class KnownTrainers:
    def get_ready(self) -> None:
        accelerate.wrap_prepare()

    def length_is_asked(self, dataset: object, epochs: Epochs) -> None:
        lightning.join(dataset, epochs)

    def takes_epoch(self, epochs: Epochs, epoch: int) -> bool:
        return accelerate.takes_epoch(epochs, epoch)

    def deals_out_batches(self, epochs: Epochs) -> bool:
        return accelerate.deals_out_batches(epochs)

    def loader_keeps_state(self) -> bool:
        return bool(caller("torchdata"))
