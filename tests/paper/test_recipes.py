"""The recipes and experiments against the paper's appendix, which is typed out again here."""

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.paper.experiments import AS_PUBLISHED, EXPERIMENTS
from qnorm_cuda.paper.recipes import RECIPES
from qnorm_cuda.paper.results import published_cells
from qnorm_cuda.paper.scale import Scale
from qnorm_cuda.workflows.folders import PROTOCOL
from qnorm_cuda.workflows.training.objectives import method_of
from qnorm_cuda.workflows.training.trainer import make_network, make_optimiser

STEPS = {"schedule": "steps", "drops": (1 / 2, 2 / 3), "augment": False, "perturbation": "linf"}
SGD = {"dataset": "cifar10", "optimiser": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
MNIST = STEPS | {"dataset": "mnist", "eps": 0.3, "optimiser": "adam", "lr": 0.001, "epochs": 10}
CIFAR10 = STEPS | SGD | {"eps": 0.03, "epochs": 200}
SPATIAL = SGD | {"perturbation": "spatial", "schedule": "triangle", "peak": 2 / 5}
RELEASED = {"objective": "pgd", "attack": "released"}
POWERS = (1, 10, 100, 1000)

MNIST_ROWS = {
    "Standard": MNIST | {"objective": "standard", "weight_decay": 0},
    **{f"MC q={q}": MNIST | {"objective": "mc", "q": q, "m": 50} for q in POWERS},
    **{f"PS q={q}": MNIST | {"objective": "ps", "q": q, "m": 25, "L": 2} for q in POWERS},
    "PGD-50": MNIST | RELEASED | {"steps": 50},
}
APPENDIX = {
    4: MNIST_ROWS,
    5: MNIST_ROWS,
    6: {
        "Standard": CIFAR10 | {"objective": "standard"},
        **{f"MC q={q}": CIFAR10 | {"objective": "mc", "q": q, "m": 10} for q in POWERS},
        "PGD-10": CIFAR10 | RELEASED | {"steps": 10},
    },
    7: {
        "Standard": SPATIAL | {"objective": "standard", "epochs": 50, "augment": True},
        **{
            f"MC q={q}": SPATIAL
            | {"objective": "mc", "q": q, "m": 10, "epochs": 200, "augment": False}
            for q in (1, 10, 100)
        },
    },
}


@pytest.mark.parametrize("number", APPENDIX)
def test_every_row_has_the_papers_settings(number):
    table = EXPERIMENTS[f"table {number}"]
    assert list(table.rows) == list(APPENDIX[number])
    assert table.seeds == 3
    for row, expected in APPENDIX[number].items():
        settings = Scale().settings(table.rows[row], seed=0)
        assert {name: getattr(settings, name) for name in expected} == expected
        assert (settings.batch_size, settings.limit, settings.warmup) == (128, None, 0)
        assert bool(settings.validation) == row.startswith("PGD")


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (
            4,
            [
                "mc-q1+10+100+1000-m2000-all",
                "ps-q10-m100-L20-all",
                "released-steps100-restarts1-all",
            ],
        ),
        (
            5,
            [
                "released-steps100-restarts1-all",
                f"projected-steps100-restarts1-attack1000-protocol{PROTOCOL}-all",
            ],
        ),
        (6, ["mc-q1+10+100+1000-m500-all", "ps-q1-m50-L10-all", "released-steps50-restarts10-all"]),
        (7, ["mc-q1+10+100+1000-m500-first1000", "ps-q1000-m500-L20-first1000"]),
    ],
)
def test_evaluation_has_the_papers_settings_and_every_published_cell(number, expected):
    table = Scale().shrink(EXPERIMENTS[f"table {number}"])
    assert set(expected) < {measure.name for measure in table.measures}
    columns = {c.published for c in table.columns if c.part == AS_PUBLISHED and c.published}
    cells = {(number, row, column) for row in table.rows for column in columns}
    assert cells == {key for key in published_cells() if key[0] == number}


def test_the_figures_have_the_papers_settings():
    for number, powers, steps in ((2, {10, 1000}, 10), (3, {1, 100}, 20)):
        paths = [m for m in EXPERIMENTS[f"figure {number}"].measures if m.kind == "ps"]
        assert {(m.q[0], m.L, m.images) for m in paths} == {(q, steps, 128) for q in powers}


def test_path_sampling_has_the_published_steps():
    methods = {q: method_of(RECIPES[f"mnist-ps-{q}"]) for q in POWERS}
    assert [method.rho_at(q) for q, method in methods.items()] == [0.6, 0.6, 0.4, 0.2]
    assert methods[10] == qn.Paper(m=25, L=2, sigma=0.1)


def test_the_networks_and_optimisers():
    for recipe, weights in (("mnist-standard", 3_255_914), ("cifar10-standard", 11_172_170)):
        with torch.device("meta"):
            network = make_network(RECIPES[recipe])
        assert sum(parameter.numel() for parameter in network.parameters()) == weights
    assert make_optimiser(RECIPES["cifar10-standard"], network).defaults["nesterov"]


def test_published_cells_are_read():
    assert published_cells()[4, "Standard", "ps 1000"] == (4.456, 0.495)
    assert published_cells()[5, "PGD-50", "robust_accuracy"] == (91.55, None)
