"""Every kind of data gives what the same tensors give."""

import gzip
import itertools
import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

from qnorm_cuda import QNormWarning
from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.networks import MnistCnn

from .helpers import COLOURS, Colours, quick, same_examples, save_images, tinted

X, Y = tinted(20)
BYTES = (X * 255).round().byte().numpy()
DATASET = data.TensorDataset(X, Y)


@pytest.fixture(scope="module")
def expected():
    return quick(Colours(), (X, Y))


class Rows(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Records:
    """Like a Hugging Face data set."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"image": Image.fromarray(BYTES[index].transpose(1, 2, 0)), "label": int(Y[index])}


class Pictures(data.IterableDataset):
    def __iter__(self):
        return (Records()[index] for index in range(len(X)))


def joined(items):
    return [torch.cat(parts) for parts in zip(*items, strict=True)]


LOADERS = {
    "records": Records,
    "loader": lambda: data.DataLoader(DATASET, batch_size=7),
    "shuffled": lambda: data.DataLoader(DATASET, batch_size=7, shuffle=True, drop_last=True),
    "one rank's": lambda: data.DataLoader(DATASET, sampler=data.DistributedSampler(DATASET, 3, 1)),
    "data set": lambda: DATASET,
    "iterable data set": Rows,
    "iterable pictures": Pictures,
    "items of four rows": lambda: data.DataLoader(
        data.TensorDataset(X.view(5, 4, 3, 4, 4), Y.view(5, 4)), 2, shuffle=True, collate_fn=joined
    ),
    "the first of more": lambda: data.DataLoader(
        DATASET + DATASET, 7, sampler=data.SequentialSampler(range(20))
    ),
    "with an index": lambda: data.DataLoader(data.TensorDataset(X, Y, torch.arange(20)), 7),
    "generator": lambda: zip(X.split(3), Y.split(3), strict=True),
    "dicts": lambda: [{"pixel_values": X, "labels": Y}],
    "one-hot": lambda: (X, torch.eye(3)[Y]),
    "numpy": lambda: (BYTES, Y.numpy()),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders(kind, expected):
    assert same_examples(quick(Colours(), LOADERS[kind]()), expected)


ARCHIVES = {
    "bytes": {"x": BYTES, "y": Y.numpy()},
    "channels last": {"images": BYTES.repeat(2, 2).transpose(0, 2, 3, 1), "labels": Y[:, None]},
    "big-endian floats": {"X": X.numpy().astype(">f4"), "Y": Y.float()},
    "by column": {"arr_0": np.asfortranarray(BYTES), "arr_1": Y},
    "splits": {"x_train": BYTES[:2], "y_train": Y[:2], "x_test": BYTES, "y_test": Y},
    "names": {"x": BYTES, "y": np.array(COLOURS)[Y]},
    "byte strings": {"x": BYTES, "y": np.array(COLOURS, "S")[Y]},
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_npz(tmp_path, kind, expected):
    np.savez_compressed(tmp_path / "a.npz", **ARCHIVES[kind])
    found = quick(Colours(), tmp_path / "a.npz", classes=COLOURS)
    assert torch.allclose(found.examples["clean_loss"], expected.examples["clean_loss"], 1e-4)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": BYTES, "y": np.array([{}] * 20)}, "could run code"),
        ({"a": BYTES, "b": Y}, "name the inputs x and the labels y"),
        ({"x": BYTES, "y": Y, "x_test": BYTES}, "the labels y_test"),
        ({"images": BYTES, "labels": Y, "targets": Y}, "unclear which to use"),
        ({"x": BYTES, "y": Y[:5]}, "20 inputs need 20 class labels"),
        ({"x": BYTES, "y": Y + 1}, "a label is 3"),
        ({"x": BYTES, "y": Y / 2}, "0.5 is not a class index"),
        ({"x": BYTES.astype(int), "y": Y}, "give uint8"),
        ({"x": BYTES.astype(float), "y": Y}, "outside bounds"),
        ({"x": BYTES[:0], "y": Y[:0]}, "no example"),
    ],
)
def test_a_bad_npz_names_its_fault(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=cause):
        quick(Colours(), tmp_path / "a.npz", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_byte_strings_are_read_as_utf_8():
    names = ["écarlate", "vert", "bleu"]
    y = np.array([name.encode() for name in names])[Y]
    assert quick(Colours(), (X, y), classes=names).examples["label"].tolist() == Y.tolist()
    y[4] = names[0].encode("cp1252")
    with pytest.raises(UsageError, match=r"row 4, the label .* is not UTF-8"):
        quick(Colours(), (X, y), classes=names)


SOURCES = {
    "arrays": lambda y: (X, y),
    "data set": lambda y: data.TensorDataset(X, y),
    "loader": lambda y: data.DataLoader(data.TensorDataset(X, y), batch_size=3),
    "generator": lambda y: zip(X.split(3), y.split(3), strict=True),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "row",
    [[1, 1, 0], [0, 0, 0], [torch.nan, 0, 1], [2, -1, 0], [3.2, 0.1, 7], [1, 2, 0], 0.5, torch.nan],
)
def test_a_label_that_is_no_one_class_is_named_with_its_row(source, row):
    y = torch.eye(3)[Y] if isinstance(row, list) else Y.float()
    y[7] = torch.tensor(row)
    with pytest.raises(UsageError, match=r"in row 7, the label .*loss="):
        quick(Colours(), SOURCES[source](y))


def test_a_mask_given_as_a_label_is_named_by_its_shape():
    with pytest.raises(UsageError, match=r"in row 0, the label of shape \(9, 9\) is not.*loss="):
        quick(Colours(), (X[:2], torch.zeros(2, 9, 9)))


@pytest.mark.parametrize("y", [[[0], [1, 2]], [0, None], [["a", "b"]] * 2])
def test_lists_of_tags_are_refused(y):
    with pytest.raises(UsageError, match=r"in row \d, the label .* is not one class.*loss="):
        quick(Colours(), (X[:2], y))


def test_a_file_that_is_not_an_npz(tmp_path):
    (tmp_path / "a.npz").write_text("hello")
    with pytest.raises(UsageError, match="is damaged"):
        quick(Colours(), tmp_path / "a.npz")


def test_a_folder_as_people_keep_it(tmp_path):
    odd = os.fsdecode(b"blue/caf\xe9.png")  # not UTF-8
    save_images(tmp_path, ["Red/A.PNG", "green/deeper/été 1.Jpeg", odd])
    save_images(tmp_path, [".DS_Store", "Red/._A.PNG", "__MACOSX/a.png", ".cache/a.png"])
    (tmp_path / "green/loop").symlink_to(tmp_path)
    (tmp_path / "Red/broken.jpg").write_text("not a picture")
    (tmp_path / "Red/link.jpg").symlink_to("nowhere")
    (tmp_path / "notes.txt").touch()
    with pytest.warns(QNormWarning, match="2 of 5 examples could not be read"):
        found = quick(Colours(), tmp_path, classes=COLOURS, out=tmp_path / "run")
    assert (found.count, found.clean_accuracy.value, found.labels) == (3, 1, "its subfolders")
    assert [entry["name"] for entry in found.skipped] == ["Red/broken.jpg", "Red/link.jpg"]
    assert "Red/link.jpg: No such file" in str(found)
    assert found.notes == ["Files that are not images were ignored: 'notes.txt'."]


def test_a_folder_with_a_table(tmp_path):
    save_images(tmp_path, ["1.png", "2.png", "3.png"])
    (tmp_path / "l.csv").write_text("file;label\n2.png;Green\n1.png;0\n")
    options = {"labels": tmp_path / "l.csv", "classes": COLOURS}
    with pytest.raises(UsageError, match=r"no label for '3\.png'.*--skip-unlabelled"):
        quick(Colours(), tmp_path, **options)
    found = quick(Colours(), tmp_path, skip_unlabelled=True, **options)
    assert (found.examples["label"].tolist(), found.labels, found.notes) == ([0, 1], "l.csv", [])


@pytest.mark.parametrize(("prefix", "labels"), [("", None), ("holiday/", "none")])
def test_without_labels_the_prediction_is_the_label(tmp_path, prefix, labels):
    save_images(tmp_path, [f"{prefix}{number}.png" for number in range(3)])
    found = quick(Colours(), tmp_path, labels=labels)
    assert (found.examples["label"].tolist(), found.labels) == ([0, 1, 2], None)
    assert "There are no labels" in str(found)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "found no images"),
        (["a.png", "red/b.png"], "images outside them: 'a.png'"),
        (["train/a.png", "Val/b.png", "more/c.png"], "split into 'Val', 'train'"),
        (["test/red/a.png", "test/green/b.png"], "split into 'test'"),
        (["train/red/a.png", "eval/red/b.png"], "split into 'eval', 'train'"),
    ],
)
def test_a_folder_that_cannot_be_labelled(tmp_path, names, cause):
    with pytest.raises(UsageError, match=cause):
        quick(Colours(), save_images(tmp_path, names))


def test_images_of_several_sizes_need_one(tmp_path):
    Image.new("RGB", (9, 5), "blue").save(save_images(tmp_path, ["a.png"]) / "b.png")
    with pytest.raises(UsageError, match=r"b\.png has shape \(3, 5, 9\).*--size"):
        quick(Colours(), tmp_path)
    found = quick(Colours(), tmp_path, size=(2, 6))
    assert (found.settings["shape"], found.examples["predicted"].tolist()) == ([3, 2, 6], [0, 2])


def test_torchvisions_numbering_of_subfolders_is_matched_by_name(tmp_path):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(save_images(tmp_path, ["red/a.png", "green/b.png"]))
    found = quick(Colours(), dataset, classes=COLOURS)
    assert (found.examples["label"].tolist(), found.clean_accuracy.value) == ([1, 0], 1)


@pytest.mark.parametrize("kind", ["plain", "with paths", "tensors", "own labels", "own indices"])
def test_other_image_folders_are_matched_by_name_unless_they_do_their_own_numbering(tmp_path, kind):
    from torchvision.datasets import ImageFolder

    class Plain(ImageFolder):
        pass

    class WithPaths(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.samples[index][0]

    class OwnLabels(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, COLOURS.index(self.classes[label])

    class OwnIndices(ImageFolder):
        def find_classes(self, directory):
            return ["green", "red"], {"green": 1, "red": 0}

    kinds = {"plain": Plain, "with paths": WithPaths, "own labels": OwnLabels}
    kinds |= {"tensors": ImageFolder, "own indices": OwnIndices}
    save_images(tmp_path, ["red/a.png", "green/b.png"])
    dataset = kinds[kind](tmp_path, target_transform=torch.tensor if kind == "tensors" else None)
    found = quick(Colours(), data.Subset(dataset, [0, 1]), classes=COLOURS)
    assert (found.examples["label"].tolist(), found.clean_accuracy.value) == ([1, 0], 1)


def test_an_example_with_nan_is_skipped():
    x = X.clone()
    x[0, 0, 0, 0] = torch.nan
    with pytest.warns(QNormWarning, match="1 of 20 examples could not be read"):
        found = quick(Colours(), (x, Y))
    assert found.skipped == [{"name": "0", "cause": "it contains NaN or inf"}]


def test_a_limit_takes_a_seeded_sample_that_keeps_each_examples_result(expected):
    found, other = (quick(Colours(), DATASET, limit=6, seed=seed) for seed in (0, 1))
    index = found.examples["index"]
    assert len(index) == 6
    assert index.tolist() not in (list(range(6)), other.examples["index"].tolist())
    assert torch.allclose(found.examples["log_value"], expected.examples["log_value"][:, index])


def test_a_limit_samples_all_of_a_list_of_batches_and_refuses_an_endless_stream():
    x, y = tinted(60)
    batches = list(zip(x.split(4), y.split(4), strict=True))
    found = quick(Colours(), batches, limit=10).examples
    assert (len(found["index"]), found["index"].max() > 40) == (10, True)
    assert torch.equal(found["label"], y[found["index"]])
    assert quick(Colours(), iter(batches[:5]), limit=10**9).count == 20
    with pytest.raises(UsageError, match="limit takes a random sample"):
        quick(Colours(), itertools.cycle(batches), limit=18)


def test_mnist_with_a_checkpoint_in_the_authors_layout(tmp_path):
    network, pixels = MnistCnn(), torch.randint(256, (2, 1, 28, 28), dtype=torch.uint8)
    torch.save({"model": network.state_dict()}, tmp_path / "model.pth")
    logits = network(pixels / 255)
    labels = logits.argmax(1)
    files = {
        "t10k-images-idx3-ubyte.gz": struct.pack(">4I", 2051, 2, 28, 28) + pixels.numpy().tobytes(),
        "t10k-labels-idx1-ubyte.gz": struct.pack(">2I", 2049, 2) + bytes(labels.tolist()),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(gzip.compress(content))
    found = quick(tmp_path / "model.pth", "mnist", root=tmp_path, device="cpu")
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert found.clean_loss.value == pytest.approx(loss, rel=1e-5)


class Masked(Colours):
    def forward(self, images, mask=1):
        return super().forward(images * mask)


MASKS = torch.arange(20 * 16).view(20, 1, 4, 4) % 7 / 6
RECORDS = [{"x": X[n], "y": Y[n], "mask": MASKS[n], "id": n, "file": "a"} for n in range(20)]


@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_a_loaders_masks_reach_a_model_that_names_them(wrap):
    found = quick(Masked(), wrap(data.DataLoader(RECORDS, 6)), limit=18, batch_size=5).examples
    expected = cross_entropy(Masked()(X, MASKS), Y, reduction="none")[found["index"]]
    assert found["clean_loss"].tolist() == pytest.approx(expected.tolist(), rel=1e-4)


def test_masks_that_a_model_might_take_are_not_dropped():
    with pytest.raises(UsageError, match=r"also gives '\[2\]'"):
        quick(Masked(), data.TensorDataset(X, Y, MASKS))
    with pytest.raises(UsageError, match="also gives 'mask'"):
        quick(lambda x, **more: Masked()(x, **more), data.DataLoader(RECORDS, 6))
    assert quick(Colours(), data.DataLoader(RECORDS, 6)).count == 20
    assert quick(Masked(), data.TensorDataset(X, Y, MASKS), extra={"mask": MASKS}).count == 20


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_takes_a_loader_with_indices():
    traced = torch.jit.trace(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), X)
    assert quick(traced, LOADERS["with an index"]()).clean_accuracy.value == 1


def test_a_batch_with_two_keys_for_labels_is_refused():
    with pytest.raises(UsageError, match="name the inputs x, the labels y"):
        quick(Colours(), [{"image": X, "label": Y, "target": 2 - Y}])


@pytest.mark.parametrize("kind", ["a missing class", "another order"])
def test_torchvisions_numbering_is_refused_where_it_cannot_be_matched(tmp_path, kind):
    from torchvision.datasets import ImageFolder

    is_missing = kind == "a missing class"
    save_images(tmp_path, ["red/a.png", "green/b.png", "navy/c.png"][: 3 - is_missing])
    with pytest.raises(UsageError, match=r"cannot be matched.*--classes"):
        quick(Colours(), ImageFolder(tmp_path), classes=None if is_missing else COLOURS)


def test_two_npy_files(tmp_path, expected):
    np.save(tmp_path / "fog.npy", BYTES.repeat(2, 2).transpose(0, 2, 3, 1))
    np.save(tmp_path / "labels.npy", Y.byte())
    found = quick(Colours(), tmp_path / "fog.npy", labels=tmp_path / "labels.npy")
    assert torch.allclose(found.examples["clean_loss"], expected.examples["clean_loss"], 1e-4)
    (tmp_path / "fog.npy").write_bytes((tmp_path / "fog.npy").read_bytes()[:-1])
    with pytest.raises(UsageError, match=r"fog\.npy is damaged"):
        quick(Colours(), tmp_path / "fog.npy")


def test_a_damaged_npz_is_refused_whichever_rows_are_sampled(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=BYTES, y=Y)
    path.write_bytes(path.read_bytes().replace(BYTES[7].tobytes(), BYTES[8].tobytes()))
    with pytest.raises(UsageError, match="is damaged"):
        quick(Colours(), path, limit=1)


@pytest.mark.parametrize(
    ("first", "stored", "layout", "shape"),
    [
        (nn.Conv1d(2, 1, 1), (2, 6), None, [2, 6]),
        (nn.Identity(), (2, 6), None, [2, 6]),
        (nn.Conv2d(1, 1, 1), (2, 6), None, [1, 2, 6]),
        (nn.Conv2d(3, 1, 1), (2, 6, 3), None, [3, 2, 6]),
        (nn.Identity(), (2, 6, 3), "images", [3, 2, 6]),
        (nn.Identity(), (2, 6, 3), "stored", [2, 6, 3]),
    ],
)
def test_only_images_change_their_shape(tmp_path, first, stored, layout, shape):
    np.savez(path := tmp_path / "a.npz", x=torch.rand(2, *stored))
    model = nn.Sequential(first, nn.Flatten())
    assert quick(model, path, layout=layout).settings["shape"] == shape
    if layout:
        with pytest.raises(UsageError, match=r"--layout images.*--layout stored"):
            quick(model, path)


def test_targets_with_channels_last_follow_their_images(tmp_path):
    def squared_error(outputs, y):
        return (outputs - y).square().mean((1, 2, 3))

    x = torch.rand(2, 5, 6, 3)
    np.savez(tmp_path / "a.npz", x=x, y=x + 0.5)
    found = quick(nn.Identity(), tmp_path / "a.npz", loss=squared_error, layout="images")
    assert found.clean_loss.value == pytest.approx(0.25)
