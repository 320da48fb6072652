import os
import pickle

import pytest
import torch

from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.datasets import CLASSES, load_dataset

from ..data import cifar_batches, made_up, write_binary_batches, write_idx


def assert_reads(name, root):
    for train, expected in ((True, made_up(name, 40)), (False, made_up(name, 10, start=40))):
        found = load_dataset(name, root, train)
        assert found.pixels.tolist() == expected[0].tolist()
        assert found.labels.tolist() == expected[1].tolist()


@pytest.mark.parametrize(
    ("inside", "options"), [("", {}), ("MNIST/raw", {"packed": True}), ("mnist", {"dot": "."})]
)
def test_idx_files(tmp_path, inside, options):
    write_idx(tmp_path / inside, **options)
    assert_reads("mnist", tmp_path)


def test_binary_batches(tmp_path):
    write_binary_batches(tmp_path / "cifar-10-batches-bin")
    assert_reads("cifar10", tmp_path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("key", [str, str.encode])
def test_python_batches(tmp_path, key, protocol):
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for name, pixels, labels in cifar_batches():
        batch = {key("data"): pixels.reshape(len(labels), -1), key("labels"): labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    assert_reads("cifar10", tmp_path)


def test_a_batch_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UsageError, match=r"asks to run .*mkdir"):
        load_dataset("cifar10", tmp_path, train=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", CLASSES)
def test_class_folders(tmp_path, name):
    image = pytest.importorskip("PIL.Image")
    pixels, labels = made_up(name, 20)
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := tmp_path / "test" / CLASSES[name][label].title()).mkdir(
            parents=True, exist_ok=True
        )
        image.fromarray(picture.transpose(1, 2, 0).squeeze()).save(folder / f"{number}.PNG")
    (folder / ".DS_Store").touch()
    found = load_dataset(name, tmp_path, train=False)
    assert sorted(zip(found.labels.tolist(), found.pixels.tolist(), strict=True)) == sorted(
        zip(labels.tolist(), pixels.tolist(), strict=True)
    )
    assert found.labels.tolist() != sorted(labels)

    (folder / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(UsageError, match=r"cut\.png"):
        load_dataset(name, tmp_path, train=False)
    folder.rename(folder.with_name("sofa"))
    with pytest.raises(UsageError, match="class folder 'sofa'"):
        load_dataset(name, tmp_path, train=False)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(UsageError, match=r"no mnist training set in .*IDX files"):
        load_dataset("mnist", tmp_path, train=True)
    path = write_idx(tmp_path, packed=True) / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match=r"damaged .*fetch them again"):
        load_dataset("mnist", tmp_path, train=True)


def test_with_no_folder_torchvision_downloads(tmp_path, monkeypatch):
    datasets = pytest.importorskip("torchvision.datasets")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")

    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr(datasets, "MNIST", offline)
    with pytest.raises(UsageError, match=r"could not download mnist .*--data"):
        load_dataset("mnist", None, train=True)
    monkeypatch.setattr(datasets, "MNIST", lambda root, download: write_idx(root / "MNIST/raw"))
    assert_reads("mnist", None)
