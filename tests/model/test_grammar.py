import pytest
from hypothesis import given
from hypothesis import strategies as st

from packhorse import InvalidRequest, JobSpec, TaskSpec
from packhorse.model.spec import grammar
from packhorse.model.spec.properties import parse_value, properties
from packhorse.model.spec.settings import Settings

GRAMMARS = list(
    {
        id(known.grammar): known.grammar
        for table in (JobSpec, TaskSpec, Settings)
        for known in properties(table).values()
    }.values()
)


@given(st.sampled_from(GRAMMARS), st.text("0123456789-+.,:;=*/ \\eTZminaxNormal٣²", max_size=30) | st.text())
def test_any_text_gives_a_value_or_an_error_that_says_what_is_expected(kind, typed):
    try:
        parse_value("/flag", kind, typed)
    except InvalidRequest as error:
        assert str(error).endswith(f"Expected {kind.form}.")


def test_every_priority_reads_back_as_it_is_shown():
    assert all(grammar.PRIORITY.parse(grammar.PRIORITY.show(value)) == value for value in range(4001))


@pytest.mark.parametrize(("value", "shown"), [(2100, "Normal+100"), (2500, "Normal+500"), (2501, "AboveNormal-499")])
def test_a_priority_is_shown_by_its_nearest_name(value, shown):
    assert grammar.PRIORITY.show(value) == shown
