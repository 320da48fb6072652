"""The learning rate, q and eps, as functions of the epochs done. They are set at every step."""

from .settings import Settings


def learning_rate(settings: Settings, epochs_done: float) -> float:
    share = epochs_done / settings.epochs
    if settings.schedule == "triangle":
        return settings.lr * min(share / settings.peak, (1 - share) / (1 - settings.peak))
    return settings.lr / 10 ** sum(share >= drop for drop in settings.drops)


def q_at(settings: Settings, epochs_done: float) -> float:
    if epochs_done >= settings.warmup:
        return settings.q
    return settings.q ** (epochs_done / settings.warmup)


def eps_at(settings: Settings, epochs_done: float) -> float:
    return settings.eps * (min(1, epochs_done / settings.ramp) if settings.ramp else 1)
