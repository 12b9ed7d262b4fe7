"""A label means the class that its writer meant, or is refused."""

import re
import shlex

import pytest

from imkern.cli.options import label_map
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Classes, Label, class_names
from imkern.runtime.data.rows import read_rows

STARS = ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"]


@pytest.mark.parametrize(
    ("names", "mapped", "label", "index"),
    [
        (["LABEL_0", "LABEL_1"], {"bad": "LABEL_1"}, Label("Bad"), 1),
        (["LABEL_0", "LABEL_1"], {"LABEL_1": "bad"}, Label("bad"), 1),
        (["LABEL_0", "LABEL_1"], None, Label("bad"), None),
        (["LABEL_0", "LABEL_1"], None, Label("1"), 1),
        (["not_entailment", "entailment"], None, Label("Not entailment"), 0),
        (["1", "2", "3"], None, Label("1.0"), 0),
        (["1", "2", "3"], None, Label("0"), None),
        (["a", "b"], None, Label("2"), None),
        (["a", "b"], None, Label("-1"), None),
        (["a", "b"], None, Label("0.5"), None),
        # A number that the names hold is no place in their list.
        (STARS, None, Label("3"), None),
        (STARS, None, Label("3 Stars"), 2),
        (["one star", "two stars", "three stars"], None, Label("1"), None),
        (["P1", "P2", "other"], None, Label("1"), None),
        (["0 - bad", "1 - good"], None, Label("1"), 1),
        (["flu", "covid19", "top 2"], None, Label("1"), 1),
        # A source that has both a name and a place for each class.
        (["1", "2", "3"], None, Label("2", 1), 1),
        (["1", "2", "3"], None, Label("2 stars", 1), None),
        (["0", "1"], None, Label("good", 1), 1),
        (["LABEL_0", "LABEL_1"], None, Label("1", 0), 0),
        (["bad", "good"], None, Label("1", 0), None),
        (["bad", "good"], None, Label("1", 1), 1),
    ],
)
def test_labels(names, mapped, label, index):
    assert Classes(names, mapped).find(label) == index


def test_ratings_are_refused_with_a_map_for_each_reading():
    with pytest.raises(ValueError, match="line 2 has the label '1'") as refusal:
        Classes(STARS).index(Label("1"), "line 2")
    flags = re.findall(r"--label-map '[^']*'", str(refusal.value))
    ratings, places = (Classes(STARS, label_map(shlex.split(flag)[1])) for flag in flags)
    assert [STARS[ratings.find(Label(n))] for n in "134"] == ["1 star", "3 stars", "4 stars"]
    assert [places.find(Label(n)) for n in "134"] == [1, 3, 4]


@pytest.mark.parametrize("name", ["True", "False"])
def test_the_hint_guesses_no_class(name):
    with pytest.raises(ValueError, match=rf"--label-map {name}=CLASS\.$"):
        Classes(["negative", "positive"]).index(Label(name), "here")


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "NaN", "nan", "<NA>", "NA", "NULL", "\\N"])
def test_a_missing_value_is_no_class_unless_one_has_that_name(cell):
    rows = [{"text": "a", "label": "good"}, {"text": "b", "label": cell}]
    with pytest.raises(ValueError, match=r"row 2 has no label.*missing value"):
        read_rows(rows, Columns(classes=()), most=9)
    assert read_rows(rows, Columns(classes=()), most=9, labels="optional")[1].label is None
    assert read_rows(rows, Columns(classes=("good", cell)), most=9)[1].label == Label(cell)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.25 3.8 4", "scores, such as 0.25, 3.8"),
        ("0,5 1", "scores"),
        ("1e-05 1", "scores"),
        ("0 1 None", "'None' stands among numbers"),
        ("True False ?", "stands among numbers"),
    ],
)
def test_measurements_make_no_classes(names, message):
    with pytest.raises(ValueError, match=message):
        class_names(map(Label, names.split()))


@pytest.mark.parametrize("names", ["-1 0 1", "hate none", "1 2 3+", "2.5 3.1 other"])
def test_classes_that_only_look_like_them_stay(names):
    assert class_names(map(Label, names.split())) == names.split()


@pytest.mark.parametrize("typed", ["néga\u0301tif", "Négátif.", "ｎégátif"])
def test_another_way_to_type_a_label_makes_no_new_class(typed):
    names = class_names([Label("négátif"), Label(typed), Label("positif")])
    assert (len(names), Classes(["négátif", "positif"]).index(Label(typed), "here")) == (2, 0)
