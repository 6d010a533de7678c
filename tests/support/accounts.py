"""What must hold of the stored use after any simulation."""

import pytest
from sqlalchemy import select

from packhorse.model.api.reports import ReportQuery
from packhorse.store import schema
from packhorse.store.history import reports, usage


def check_accounts(world):
    """The jobs' lives add up to the report, and each run is kept once, failed ones too."""
    now, jobs = world.now + world.wall_offset, world.read(lambda store: store.execute(select(schema.jobs)).all())
    lives = [life for each in world.read(usage.lives, jobs, now).values() for life in each]
    total = world.read(reports.report, ReportQuery(), now).total
    assert sum(life.core_seconds for life in lives) == pytest.approx(total.core_hours * 3600, abs=0.01)
    assert sum(life.gpu_seconds for life in lives) == pytest.approx(total.gpu_hours * 3600, abs=0.01)
    kept = world.read(usage.attempts_of, [job.id for job in jobs])
    assert len({(each.kind, each.attempt, each.step) for each in kept}) == len(kept)
    failed = sum(each.kind == "Run" and each.end_cause == "ExitCode" for each in kept)
    assert failed <= total.runs_failed <= sum(each.kind == "Run" and each.state != "Finished" for each in kept)
