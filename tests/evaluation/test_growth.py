"""Work follows the size of the job. It is counted in lines of Python, since times vary."""

import ast
import graphlib
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.workflows.evaluation import conditions
from qnorm_cuda.zoo.class_names import Classes

from .helpers import Colours, quick, tinted


def lines_run(call):
    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    count, before = 0, sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def test_ten_times_the_runs():
    run = quick(Colours(), tinted(2), risks=True, risk_budget=40)
    runs = [replace(run, name=f"epoch {number}") for number in range(200)]
    few, many = (lines_run(lambda n=n: str(qn.compare(runs[:n]))) for n in (20, 200))
    assert many < 11 * few


def test_ten_times_the_classes():
    class Name(str):
        """Comparing two runs a line, which searching a list would not."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return str.__eq__(self, other)

    def match(count):
        names = [Name(f"species {number}") for number in range(count)]
        return lines_run(lambda: Classes(count, names).learn(list(map(Name, names))))

    assert match(1000) < 11 * match(100)


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_radii_for_each_example_are_not_converted_whole_for_each_batch(form, monkeypatch):
    def counting(value):
        sizes.append(len(result := numbers(value).reshape(-1)))
        return result.view(numbers(value).shape)

    sizes, numbers = [], conditions._numbers
    monkeypatch.setattr(conditions, "_numbers", counting)
    quick(Colours(), tinted(70), q=1, eps=form(torch.full((70, 1, 1, 1), 0.01)), batch_size=10)
    assert sizes.count(70) <= 2  # for the settings


def test_the_workflows_have_no_circle_of_imports():
    root = Path(qn.__file__).parent
    imports = {}
    for path in (root / "workflows").rglob("*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if getattr(n, "level", 0)]
        places = [path.parents[n.level - 1].joinpath(*(n.module or "").split(".")) for n in nodes]
        places += [p / each.name for n, p in zip(nodes, places, strict=True) for each in n.names]
        imports[path.parent if path.stem == "__init__" else path.with_suffix("")] = places
    order = list(graphlib.TopologicalSorter(imports).static_order())  # which raises at a circle
    assert order.index(root / "workflows/journal") < order.index(root / "workflows/sweep")
