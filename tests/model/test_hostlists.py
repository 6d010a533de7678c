import pytest
from hypothesis import given
from hypothesis import strategies as st

from packhorse.model.hostlists import expand, fold, fold_counts


@pytest.mark.parametrize(
    ("names", "text"),
    [("n1 n2 n3 n7 login", "n[1-3,7],login"), ("n09 n10 n9", "n[09-10,9]"), ("n2 n1", "n[2,1]"), ("a1 b1", "a1,b1")],
)
def test_both_ways(names, text):
    assert (fold(names.split()), expand(text)) == (text, names.split())


@given(st.lists(st.from_regex(r"[ab]-?[019]{0,3}", fullmatch=True)))
def test_any_list_comes_back_as_it_was(names):
    assert expand(fold(names)) == names


@pytest.mark.parametrize("text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[1,]", "n[1-999999999999]", "[1-999][1-999]"])
def test_a_bad_or_huge_list_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        expand(text)


def test_counts():
    assert fold_counts([2, 2, 2, 1]) == "2(x3),1"
