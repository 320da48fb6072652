"""Label tables, and matching labels with a model's classes."""

import csv
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.class_names import Classes, imagenet_classes
from qnorm_cuda.zoo.label_table import read_label_table

CAFE = unicodedata.normalize("NFD", "sub/café au lait.JPG")  # as macOS stores it
FILES = ["a.png", CAFE]
PLAIN = "file,label\na.png,cat\nsub/café au lait.JPG,dog\n"
TABLES = {
    "plain": PLAIN.encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": PLAIN.encode("cp1252"),
    "semicolons": PLAIN.replace(",", ";").encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "empty rows": PLAIN.replace("\n", "\n\n,\n").encode(),
    "a title": f"My photos, 2024\n\n{PLAIN}".encode(),
    "other case": "FILE,Label\nA.PNG,cat\nSUB/CAFÉ AU LAIT.jpg,dog\n".encode(),
    "no header": PLAIN.partition("\n")[2].encode(),
    "other headings": PLAIN.replace("file,label", "Bild,Klasse").encode(),
    "spaces and quotes": 'file, label\n "a.png", cat \n"sub/café au lait.JPG", "dog"'.encode(),
    "more columns": "id,Class,File Name\n1,cat,a.png\n2,dog,café au lait.JPG\n".encode(),
    "no suffixes": "image_id,label\na,cat\ncafé au lait,dog\n".encode(),
    "other roots": "path,label\n./a.png,cat\nC:\\all\\sub\\café au lait.JPG,dog\n".encode(),
    "a repeated row": f"{PLAIN}a.png,cat\n".encode(),
    "everything": (
        "Photos, labelled;;\r\n;;\r\nFile;LABEL;\r\nA.png;cat;x, y\r\n\r\ncafé au lait.jpg;dog;\r\n"
    ).encode("utf-8-sig"),
}


def read(folder, content, files=FILES):
    (folder / "labels.csv").write_bytes(content)
    return read_label_table(folder / "labels.csv", files)


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_table_gives_the_same_labels(tmp_path, form):
    assert read(tmp_path, TABLES[form]) == ({"a.png": "cat", CAFE: "dog"}, [])


@given(
    labels=st.lists(st.text("ab,;\t|\"' é", min_size=1).map(str.strip).filter(bool), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_whatever_the_csv_module_writes_is_read_back(labels, delimiter, encoding):
    expected = {f"é {number}, b;.png": label for number, label in enumerate(labels)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "labels.csv")
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("file", "label"), *expected.items()])
        assert read_label_table(path, list(expected)) == (expected, [])


def test_rows_without_files_and_files_without_rows_are_reported(tmp_path):
    labels, (absent, unlabelled) = read(tmp_path, b"gone.png,dog\na.png,cat\n")
    assert labels == {"a.png": "cat"}
    assert "not there: 'gone.png'" in absent
    assert "au lait" in unlabelled


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "head them `file` and `label`"),
        (b"x,w,z\na.png,1,2\n", "head them `file` and `label`"),
        (b"file,label\nz.png,cat\n", "labels none of the images"),
        (b"file,label\n1/a.png,cat\n1/a.png,dog\n", "'cat' on line 2 and as 'dog' on line 3"),
        (b"file,label\na.png,cat\n", "line 2 .* could be any of '1/a.png', '2/a.png'"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content, ["1/a.png", "2/a.png"])


@pytest.fixture(scope="module")
def imagenet():
    return imagenet_classes()


def indices(count, names, labels):
    classes = Classes(count, names)
    classes.learn(labels)
    return [classes.index(label) for label in labels]


def test_imagenet_labels_get_their_true_indices(imagenet):
    labels = ["n01440764", "n02085620-Chihuahua", "Golden_Retriever", "tabby cat", "967", "8.0"]
    without_synsets = [name[10:] for name in imagenet]
    for names in (imagenet, without_synsets):
        assert indices(1000, names, labels) == [0, 151, 207, 281, 967, 8]
    assert indices(1000, None, ["n02099601", "n07920052"]) == [207, 967]
    assert indices(1001, ["background", *without_synsets], ["n02099601"]) == [208]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("crane", "could be class 134 .* or 517"),
        ("cat", "not one of the model's 1000 classes .*'tiger cat'"),
        ("n99999999", "not one of the model's"),
        ("1000", "classes are 0 to 999"),
        (-100, "classes are 0 to 999"),
    ],
)
def test_a_label_that_is_no_one_class_is_refused(imagenet, label, cause):
    with pytest.raises(UsageError, match=cause):
        indices(1000, imagenet, [label])


def test_synsets_are_not_forced_on_another_thousand_classes():
    with pytest.raises(UsageError, match="not one of the model's"):
        indices(1000, [f"plant {number}" for number in range(1000)], ["n01440764"])


def test_unnamed_classes_are_sorted_only_if_all_are_there():
    assert indices(2, None, ["dog", "cat", "Cat"]) == [1, 0, 0]
    assert indices(12, None, ["10", "2"]) == [10, 2]
    with pytest.raises(UsageError, match=r"2 labels .* 3 classes without names"):
        indices(3, None, ["dog", "cat"])


def test_a_name_that_is_a_number_is_a_name():
    assert indices(3, ["1", "2", "3"], ["1", "3"]) == [0, 2]
