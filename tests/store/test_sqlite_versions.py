"""The store keeps to what the SQLite of RHEL 8, 3.26, understands."""

import pytest
from sqlalchemy import column
from sqlalchemy.dialects import sqlite

from packhorse.store.history import searches


@pytest.mark.parametrize(("descending", "spelled"), [(False, ["name", "id"]), (True, ["name DESC", "id DESC"])])
def test_an_order_does_not_say_where_nulls_go(descending, spelled):
    keys = searches._directed([column("id")], descending, [column("name")])
    assert [str(key.compile(dialect=sqlite.dialect())) for key in keys] == spelled
