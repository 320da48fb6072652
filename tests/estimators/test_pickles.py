"""Pickles of the first release still open, and new ones name no private module."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qnorm_cuda as qn

from ..models import small_problem

FROZEN = Path(__file__).parent / "frozen" / "pickles-1"
SAMPLES = sorted(FROZEN.glob("*.pickle"))


def our_modules(content):
    texts = (text for _, text, _ in pickletools.genops(content) if isinstance(text, str))
    return {text for text in texts if text.startswith("qnorm_cuda")}


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_released_pickle_prints_as_it_did_and_is_saved_again_by_public_names(path):
    assert our_modules(path.read_bytes()) - {"qnorm_cuda"}
    found = pickle.loads(path.read_bytes())
    assert f"{found!r}\n" == path.with_suffix(".txt").read_text()
    again = pickle.dumps(found)
    assert our_modules(again) == {"qnorm_cuda"}
    assert repr(pickle.loads(again)) == repr(found)


def test_a_released_pickle_opens_before_the_package_is_imported():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).settings['method'])"
    content = (FROZEN / "adaptive.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", program], input=content)
    assert printed == b"Adaptive(budget=20)\n"


def test_a_released_loss_goes_on_training():
    problem, stored = small_problem(), pickle.loads((FROZEN / "loss.pickle").read_bytes())
    fresh = qn.QNormLoss(10, eps=0.1, method=qn.MonteCarlo(3), seed=4)
    assert torch.equal(stored(*problem), fresh(*problem))
