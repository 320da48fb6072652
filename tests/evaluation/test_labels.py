"""Label tables, and matching labels with a model's classes."""

import csv
import random
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.class_names import Classes, imagenet_classes, read_class_file
from qnorm_cuda.zoo.examples import Choices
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
    "spaces": 'file label\na.png cat\n"café au lait.JPG" dog\n'.encode(),
    "spaces, label first": 'cat  a.png\ndog  "sub/café au lait.JPG"\n'.encode(),
    "bars": PLAIN.replace(",", " | ").encode(),
    "R's row names": '"file" "label"\n"1" "a.png" "cat"\n"2" "café au lait.JPG" "dog"'.encode(),
    "`label` before all": "file,class,label\na.png,3,cat\ncafé au lait.JPG,5,dog\n".encode(),
    "boxes": "a.png\tcat\t0\t32\t44\t62\ncafé au lait.JPG\tdog\t5\t5\t7\t9\n".encode(),
    "numbered rows": "0,a.png,cat\n1,café au lait.JPG,dog\n".encode(),
    "a title like headings": "Image label\na.png,cat\ncafé au lait.JPG,dog\n".encode(),
    "everything": (
        "Photos, labelled;;\r\n;;\r\nFile;LABEL;Note\r\nA.png;cat;x, y\r\ncafé au lait.jpg;dog;"
    ).encode("utf-8-sig"),
}


def read(folder, content, files=FILES, **choices):
    (folder / "labels.csv").write_bytes(content)
    return read_label_table(folder / "labels.csv", files, Choices(**choices))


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
        assert read_label_table(path, list(expected), Choices()) == (expected, [])


def test_an_image_with_no_row_is_refused_unless_it_is_to_be_skipped(tmp_path):
    content = b"gone.png,dog\na.png,cat\n"
    with pytest.raises(UsageError, match=r"no label for .*au lait.*'gone\.png'.*--skip-unlabelled"):
        read(tmp_path, content)
    labels, (absent,) = read(tmp_path, content, skip_unlabelled=True)
    assert (labels, "not there: 'gone.png'" in absent) == ({"a.png": "cat"}, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "head the columns `file` and `label`"),
        (b"file,label\nz.png,cat\n", "no one column that names the folder's images"),
        (b"file,label\n1/a.png,cat\n1/a.png,dog\n", "line 3 .* 'dog', after 'cat' .line 2"),
        (b"file,label\na.png,cat\n", "line 2 .* could be any of '1/a.png', '2/a.png'"),
        (b"file,label\n1/a.png,cat\n2/a.png,\n", "no label for '2/a.png'"),
        (b"file,fold,label\n1/a.png,1,\n2/a.png,2,\n", "no label for '1/a.png'"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"1/a.png 3\n2/a.png 4 7\n", "line 2 .* '4' in column 2 or '7' in column 3.*loss="),
        (b"file,label\n1/a.png,cat\n2/a.png,dog,cat\n", "line 3 .* 'dog' .* or 'cat'"),
        (b"file label\n1/a.png golden retriever\n2/a.png cat\n", "line 2 .* put quotes round"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content, ["1/a.png", "2/a.png"])


@pytest.mark.parametrize(
    ("headings", "column"),
    [
        ("", 3),
        ("x,fold,Kind\n", "kind"),
        ("file,class,target\n", "target"),
        ("id,label,label\n", 3),
    ],
)
def test_the_user_chooses_between_columns(tmp_path, headings, column):
    content, expected = f"{headings}a.png,0,3\nb.png,1,4\n".encode(), {"a.png": "3", "b.png": "4"}
    with pytest.raises(UsageError, match="Choose with --label-column"):
        read(tmp_path, content, list(expected))
    assert read(tmp_path, content, list(expected), label_column=column)[0] == expected
    with pytest.raises(UsageError, match="no column of labels that is headed 'breed'"):
        read(tmp_path, content, list(expected), label_column="breed")


def test_labels_may_equal_the_stems_of_files(tmp_path):
    expected = {"0.png": "1", "1.png": "2", "2.png": "0"}
    for content in (b"1,0.png\n2,1.png\n0,2.png\n", b"label,id\n1,0\n2,1\n0,2\n"):
        assert read(tmp_path, content, list(expected)) == (expected, [])
    for content in (b"0 1\n1 2\n2 0\n", b",Nr,label\n0,2,0\n1,0,1\n2,7,2\n"):
        with pytest.raises(UsageError, match="no one column"):
            read(tmp_path, content, list(expected))


def test_two_columns_of_files_are_refused_unless_one_is_headed(tmp_path):
    files, rows = ["a.png", "b.png"], "a.png,b.png,3\nb.png,a.png,4\n"
    with pytest.raises(UsageError, match="no one column"):
        read(tmp_path, f"query,match,label\n{rows}".encode(), files)
    labels, _ = read(tmp_path, f"file,match,label\n{rows}".encode(), files)
    assert labels == {"a.png": "3", "b.png": "4"}


@pytest.mark.parametrize("counter", ["", "id"])
def test_row_numbers_do_not_stand_in_for_misnamed_files(tmp_path, counter):
    content = f"{counter},file,label\n0,1.jpg,cat\n1,0.jpg,dog\n"
    with pytest.raises(UsageError, match="no one column"):
        read(tmp_path, content.encode(), ["0.png", "1.png"])
    labels, _ = read(tmp_path, content.encode(), ["0.jpg", "1.jpg"])
    assert labels == {"1.jpg": "cat", "0.jpg": "dog"}


def test_a_row_for_a_missing_file_is_not_taken_for_the_headings(tmp_path):
    content = b"a.png,n\ngone.png,y\nb.png,y\n"
    labels, (absent,) = read(tmp_path, content, ["a.png", "b.png"], skip_unlabelled=True)
    assert (labels, "'gone.png'" in absent) == ({"a.png": "n", "b.png": "y"}, True)


def table_indices(folder, cells, count, names=None):
    files = [f"{number}.png" for number in range(len(cells))]
    rows = "".join(f"{file};{cell}\n" for file, cell in zip(files, cells, strict=True))
    return indices(count, names, list(read(folder, rows.encode(), files)[0].values()))


@pytest.mark.parametrize("names", [None, ["red", "green", "blue"]])
@pytest.mark.parametrize("cell", ["N/A", "#VALUE!", "tbd", "1.000", "1,000", "0.5", "0 1", "3"])
def test_a_stray_cell_among_indices_is_named_with_its_line(tmp_path, cell, names):
    with pytest.raises(UsageError, match=rf"'{cell}' \(line 2 of .*labels.csv\)"):
        table_indices(tmp_path, ["0", cell, "2"], 3, names)


def test_a_missing_value_is_not_made_a_class(tmp_path):
    with pytest.raises(UsageError, match=r"'NaN' \(line 3"):
        table_indices(tmp_path, ["cat", "dog", "NaN"], 3)


@pytest.mark.parametrize("form", ["{:.3f}", "{:.18e}", "{:.0E}", "{:03}"])
def test_indices_that_are_all_in_one_form_are_read(tmp_path, form):
    assert table_indices(tmp_path, [form.format(index) for index in (2, 0, 1)], 3) == [2, 0, 1]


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
        ("1000", "classes are 0 to 999, so the labels look off by one"),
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


def sorted_classes(count, are_named=False):
    names = [f"class {number:03}" for number in range(count)]
    classes = Classes(count, names if are_named else None)
    classes.learn(names)
    return classes


@given(order=st.integers(2, 30).flatmap(lambda n: st.permutations(range(n))), data=st.data())
def test_sorted_order_stands_only_if_it_is_the_models(order, data):
    labels = list(range(len(order))) * data.draw(st.integers(4, 20))
    predicted = [order[label] for label in labels]
    sorted_classes(len(order), are_named=True).require_likely_order(labels, predicted)
    if predicted == labels:
        sorted_classes(len(order)).require_likely_order(labels, predicted)
    else:
        with pytest.raises(UsageError, match=r"sorted order.*fit another order.*--classes"):
            sorted_classes(len(order)).require_likely_order(labels, predicted)


@pytest.mark.parametrize(("count", "examples"), [(2, 200), (10, 64), (10, 5000), (999, 5000)])
@pytest.mark.parametrize("accuracy", [0.4, 0.9])
def test_a_poor_or_constant_model_is_not_taken_for_another_order(count, examples, accuracy):
    draw = random.Random(0)
    labels = [number % count for number in range(examples)]
    predicted = [y if draw.random() < accuracy else draw.randrange(count) for y in labels]
    classes = sorted_classes(count)
    assert classes.require_likely_order(labels, predicted) is None
    assert classes.require_likely_order(labels, [0] * examples) is None


@pytest.mark.parametrize("swap", [{3: 5, 5: 3}, {1: 2, 2: 7, 7: 1}])
@pytest.mark.parametrize(("each", "confused"), [(1, 0), (3, 0), (100, 30)])
def test_a_small_swap_is_refused(swap, each, confused):
    """In a few examples of a good model, or many of one that also confuses those classes."""
    labels = [label for label in range(10) for _ in range(each)]
    predicted = [y if n % each < confused else swap.get(y, y) for n, y in enumerate(labels)]
    with pytest.raises(UsageError, match=r"fit another order.*--classes"):
        sorted_classes(10).require_likely_order(labels, predicted)


def test_two_classes_that_look_alike_are_not_taken_for_a_swap():
    labels = [label for label in range(10) for _ in range(50)]
    predicted = [1 - y if y < 2 and n % 50 < 28 else y for n, y in enumerate(labels)]
    assert sorted_classes(10).require_likely_order(labels, predicted) is None


@pytest.mark.parametrize("source", ["synsets", "a data set"])
def test_other_assumed_orders_are_checked_on_one_example_of_each_class(source):
    classes = Classes(1000 if source == "synsets" else 3, None)
    classes.learn(*(["n01440764"],) if source == "synsets" else ([], ["ant", "bee", "cat"]))
    classes.require_likely_order([0, 1, 2], [0, 1, 2])
    with pytest.raises(UsageError, match="0 of 3 are right"):
        classes.require_likely_order([0, 1, 2], [2, 0, 1])


def test_a_name_that_is_a_number_is_a_name():
    assert indices(3, ["1", "2", "3"], ["1", "3"]) == [0, 2]
    assert indices(3, ["1", "2", "3"], ["1.0", "03"]) == [0, 2]
    with pytest.raises(UsageError, match="'1' is a class's name, but '0' can only be an index"):
        indices(3, ["1", "2", "5"], ["0", "1"])


def test_letter_case_in_a_table_never_renumbers_the_classes(tmp_path):
    with pytest.raises(UsageError, match="depends on their letter case"):
        table_indices(tmp_path, ["cat", "dog", "Dog"], 2)


def test_an_empty_file_of_classes_is_not_taken_for_none(tmp_path):
    (tmp_path / "classes.txt").write_text("\n")
    with pytest.raises(UsageError, match="is empty"):
        read_class_file(tmp_path / "classes.txt")
