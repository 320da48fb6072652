"""A run's state, and the step that advances it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...api import GraphChoice, predict
from ...messages import UsageError
from ...zoo.checkpoints import CLASS_NAMES, FORMAT, OWN_NETWORK, VERSION
from ...zoo.datasets import Images
from ...zoo.networks import MnistCnn, PreActResNet, place
from ..ranks import Ranks
from .data import ATTACK, NETWORK, Batches, Splits, seed_for, seed_generators
from .objectives import Scoring, make_objective
from .own import OwnNetwork, frozen_parts
from .schedules import eps_at, learning_rate, q_at
from .settings import Settings

EpochMetrics = dict[str, float]

COLLAPSE_SAMPLE = 256


class Diverged(UsageError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} NaN or infinite at step {step}. Any earlier checkpoint is kept, but would "
            "diverge again: start a new run with a lower --lr, or a longer --warmup"
        )


@dataclass
class Progress:
    step: int = 0
    loss_sum: float = 0.0  # over this epoch's examples so far
    seconds: float = 0.0
    metrics: list[EpochMetrics] = field(default_factory=list)  # a row an epoch
    best: dict[str, Any] | None = None  # the epoch, loss and model with the least validation loss


class Trainer:
    def __init__(
        self,
        settings: Settings,
        splits: Splits,
        ranks: Ranks,
        graphs: GraphChoice = "auto",
        own: OwnNetwork | None = None,
    ) -> None:
        """`own` takes the place of the network that the settings describe."""
        self.own, self.scoring = own, own.scoring if own else Scoring()
        self.settings, self.ranks, self.progress = settings, ranks, Progress()
        self.splits = Splits(*(images.to(ranks.device) for images in splits))
        self.batches = Batches(settings, self.splits.train)
        self.total_steps = settings.epochs * self.batches.per_epoch
        self.network = own.network if own else place(make_network(settings), ranks.device)
        self.bare = own.bare if own else self.network  # whose weights are saved
        self._frozen, self.model = frozen_parts(self.network), self.network
        self._enter_train_mode()
        # A mask of -inf, say, is no sign of divergence.
        self._finite = [name for name, w in self.bare.state_dict().items() if w.isfinite().all()]
        if ranks.size > 1:
            self.model = DistributedDataParallel(self.network, find_unused_parameters=bool(own))
        self.optimiser = make_optimiser(settings, self.network)
        self.objective = make_objective(
            settings,
            self.scoring,
            q=lambda: q_at(settings, self.progress.step / self.batches.per_epoch),
            seed=lambda: seed_for(settings, ATTACK, self.progress.step),
            graphs=graphs,
        )

    def step(self) -> float:
        """Returns the batch's mean loss, which is the same on every rank."""
        step, ranks = self.progress.step, self.ranks
        if self.own:
            seed_generators(seed_for(self.settings, NETWORK, step * ranks.size + ranks.rank))
        batch = self.batches.index(step)
        share = batch[ranks.rank :: ranks.size]
        index = share if len(share) else batch[:1]  # DDP needs a backward from every rank
        epochs_done, given = (step + 0.5) / self.batches.per_epoch, {}
        if self.settings.ramp and self.settings.uses("ramp"):
            given["eps"] = eps_at(self.settings, epochs_done)
        with self._autocast():
            x, y = self.batches.examples(step, index)
            losses = self.objective(self.model, x, y, index=index, **given)
        own_sum = losses[: len(share)].sum()
        self.optimiser.zero_grad()
        (own_sum * (ranks.size / len(batch))).backward()
        if not math.isfinite(loss_sum := ranks.sum(own_sum.detach()).item()):
            raise Diverged("the loss is", step + 1)
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate(self.settings, epochs_done)
        self.optimiser.step()
        # Sampling reads the running statistics, so they must be the ones that a checkpoint keeps.
        ranks.copy_from_first(list(self.network.buffers()))
        self.progress.step += 1
        self.progress.loss_sum += loss_sum
        return loss_sum / len(batch)

    def end_epoch(self) -> EpochMetrics:
        progress, (train, validation, test) = self.progress, self.splits
        row: EpochMetrics = {
            "epoch": len(progress.metrics) + 1,
            "seconds": round(progress.seconds, 1),
            "lr": self.optimiser.param_groups[0]["lr"],
            "train_loss": progress.loss_sum / len(train.labels),
        }
        if len(test.labels):
            row["test_loss"] = self._mean(self.scoring.clean_loss, test)
            if self.scoring.loss is None:
                row["test_accuracy"] = self._mean(self.scoring.is_right, test)
        if len(validation.labels):
            # The same noise at every epoch, so that the comparison is between the weights.
            objective = make_objective(
                self.settings, self.scoring, lambda: self.settings.q, lambda: 0
            )
            row["validation_loss"] = loss = self._mean(objective, validation)
            if progress.best is None or loss < progress.best["loss"]:
                progress.best = {"epoch": row["epoch"], "loss": loss, "model": self._weights()}
        progress.metrics.append(row)
        progress.loss_sum = 0.0
        return row

    def checkpoint(self) -> dict[str, Any]:
        state = self._described(len(self.progress.metrics), self._weights())
        if not all(state["model"][name].isfinite().all() for name in self._finite):
            raise Diverged("some weights are", self.progress.step)
        return state | {
            "opt": self.optimiser.state_dict(),
            "objective": self.objective.state_dict(),
            "progress": vars(self.progress),
        }

    def resume(self, checkpoint: dict[str, Any]) -> None:
        self.bare.load_state_dict(checkpoint["model"])
        self.optimiser.load_state_dict(checkpoint["opt"])
        self.objective.load_state_dict(checkpoint["objective"])
        self.progress = Progress(**checkpoint["progress"])

    def result(self) -> dict[str, Any]:
        """The best epoch's weights if there is a validation split, and otherwise the last."""
        if best := self.progress.best:
            return self._described(best["epoch"], best["model"])
        return self._described(self.settings.epochs, self._weights())

    def has_collapsed(self) -> bool:
        """Whether a classifier gives one class for a sample of the examples, which have several."""
        if self.scoring.loss is not None:
            return False
        x, y = self.splits.train.take(slice(COLLAPSE_SAMPLE)).examples()
        logits = predict(self.network, x, {}, self.scoring.outputs, self.settings.chunk)
        return len(logits.argmax(1).unique()) == 1 < len(y.unique())

    def _enter_train_mode(self) -> None:
        self.network.train()
        for part in self._frozen:
            part.eval()

    def _described(self, epoch: int, weights: dict[str, Tensor]) -> dict[str, Any]:
        stamp = {"format": FORMAT, "version": VERSION, "settings": asdict(self.settings)}
        if self.own and type(self.bare) not in (MnistCnn, PreActResNet):
            stamp[OWN_NETWORK] = self.own.name
        if self.own and self.own.classes:
            stamp[CLASS_NAMES] = self.own.classes
        return stamp | {"epoch": epoch, "model": weights}

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, weight in self.bare.state_dict().items()
        }

    def _autocast(self) -> torch.autocast:
        is_on = self.settings.precision == "bfloat16"
        return torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=is_on)

    def _mean(self, score: Any, images: Images) -> float:
        """Of an objective, in eval mode."""
        ranks, total = self.ranks, images.labels.new_zeros((), dtype=torch.float64)
        positions = torch.arange(len(images.labels), device=ranks.device)
        self.network.eval()
        with torch.no_grad(), self._autocast():
            for index in positions.split(self.settings.batch_size)[ranks.rank :: ranks.size]:
                total += score(self.network, *images.take(index).examples(), index=index).sum()
        self._enter_train_mode()
        return ranks.sum(total).item() / len(positions)


def make_network(settings: Settings) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(settings.seed)
        if settings.dataset == "mnist":
            return MnistCnn()
        return PreActResNet(settings.widths, settings.blocks)


def make_optimiser(settings: Settings, network: nn.Module) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimiser == "adam":
        return torch.optim.Adam(network.parameters(), fused=True, **shared)
    momentum = settings.momentum
    return torch.optim.SGD(network.parameters(), momentum=momentum, nesterov=momentum > 0, **shared)
