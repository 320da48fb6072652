"""A run's state, and the step that advances it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...api import GraphChoice
from ...messages import UsageError
from ...zoo.checkpoints import CLASS_NAMES, FORMAT, OWN_NETWORK, VERSION
from ...zoo.datasets import Images
from ...zoo.networks import MnistCnn, PreActResNet, place
from ..ranks import Ranks
from .data import ATTACK, NETWORK, Batches, Splits, seed_for, seed_generators
from .objectives import Scoring, dtype_of, forward, make_objective, make_validation
from .own import OwnNetwork, frozen_parts
from .schedules import eps_at, learning_rate, q_at
from .settings import Settings

EpochMetrics = dict[str, Any]

COLLAPSE_SAMPLE = 256
WEAK_ATTACK = "the authors' released attack (weak)"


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
            examples=len(self.splits.train.labels),
        )

    def step(self) -> float:
        """Returns the batch's mean loss, which is the same on every rank."""
        step, ranks = self.progress.step, self.ranks
        if self.own:
            seed_generators(seed_for(self.settings, NETWORK, step * ranks.size + ranks.rank))
        batch = self.batches.index(step)
        share = batch[ranks.rank :: ranks.size]
        index = share if len(share) else batch[:1]  # DDP needs a backward from every rank
        epochs_done, given = (step + 0.5) / self.batches.per_epoch, dict[str, Any]()
        x, y = self.batches.examples(step, index)
        if self.settings.ramp and self.settings.uses("ramp"):
            given["eps"] = self._rising_eps(epochs_done, x)
        if self.settings.keeps_tilts and self.settings.augment:
            given["source"] = self.batches.source(step, index)
        with self._autocast():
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
            row["validation_loss"] = loss = self._validation_loss()
            if progress.best is None or loss <= progress.best["loss"]:
                progress.best = {"epoch": row["epoch"], "loss": loss, "model": self._weights()}
        if self.settings.has_weak_attack:
            row["attack"] = WEAK_ATTACK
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
        self.progress = Progress(**checkpoint["progress"])
        if (best := self.progress.best) and checkpoint["version"] == 1:
            self.bare.load_state_dict(best["model"])  # it was judged by the training objective
            best["loss"] = self._validation_loss()
        self.bare.load_state_dict(checkpoint["model"])
        self.optimiser.load_state_dict(checkpoint["opt"])
        self.objective.load_state_dict(checkpoint["objective"])

    def finish(self) -> dict[str, Any]:
        """Goes back to the best epoch if there is a validation split, and returns the weights."""
        if best := self.progress.best:
            self.bare.load_state_dict(best["model"])
        return self._described(best["epoch"] if best else self.settings.epochs, self._weights())

    @torch.no_grad()
    def has_collapsed(self) -> bool:
        """Whether it gives one answer for a sample of the examples, whose labels differ."""
        train = self.splits.train
        sample = train.take(slice(None, None, max(1, len(train.labels) // COLLAPSE_SAMPLE)))
        x, y = sample.examples()
        self.network.eval()
        answers: list[Tensor] = []
        for part in x.split(self.settings.chunk or self.settings.batch_size):
            if self.scoring.loss is None:
                answers.append(self.scoring.logits(self.network, part).argmax(1))
            elif isinstance(outputs := forward(self.network, part), Tensor):
                answers.append(outputs.reshape(len(part), -1))
        return bool(answers) and is_constant(torch.cat(answers)) and not is_constant(y)

    def _rising_eps(self, epochs_done: float, x: Tensor) -> float:
        """It is 0 while the network's dtype would round it away, which the objective refuses."""
        eps = eps_at(self.settings, epochs_done)
        rounding = torch.finfo(dtype_of(self.network)).eps * float(x.abs().max())
        return eps if eps >= min(2 * rounding, self.settings.eps) else 0

    def _validation_loss(self) -> float:
        loss = self._mean(make_validation(self.settings, self.scoring), self.splits.validation)
        return math.inf if math.isnan(loss) else loss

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


def is_constant(rows: Tensor) -> bool:
    return torch.allclose(rows, rows[:1], atol=0)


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
