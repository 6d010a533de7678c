"""`packhorse report` on a real cluster."""

import csv
import json

from tests.support.cluster import until_file, wait_until


def report(cluster, *options):
    return json.loads(cluster.packhorse("report", "--json", *options).stdout)


def test_a_report_counts_running_and_purged_jobs_in_every_format(cluster):
    cluster.up()
    cluster.wait(cluster.submit("/projectname:=1+1", "false"), "Failed")
    running = cluster.submit("/projectname:Wing", f"touch begun; {until_file('go')}")
    wait_until((cluster.work / "begun").exists)
    wing = next(row for row in report(cluster, "--by", "project")["rows"] if row["project"] == "Wing")
    assert (wing["jobs_started"], wing["jobs_ended"]) == (1, 0) and wing["core_hours"] > 0
    (cluster.work / "go").touch()
    cluster.wait(running)

    before = report(cluster)
    cluster.cluscfg("setparams", "TtlCompletedJobs=0")
    wait_until(lambda: cluster.packhorse("jobs", "--json").stdout.strip() == "[]", "the purge")
    assert report(cluster) == before

    table = cluster.packhorse("report", "--since", "1d").stdout.splitlines()
    assert table[-1].split()[0] == "Total" and table[-1].split()[-3:] == ["2", "1", "1"]
    rows = csv.DictReader(cluster.packhorse("report", "--csv", "--by", "project,node").stdout.splitlines())
    found = {(row["project"], row["node"], row["jobs_failed"]) for row in rows}
    assert found == {("'=1+1", "node1", "1"), ("Wing", "node1", "0")}
    assert report(cluster, "--until", "2020-01-01T00:30Z") | {"total": None} == {
        "since": None,
        "until": "2020-01-01T00:00:00Z",
        "rows": [],
        "total": None,
    }


def test_a_period_that_makes_no_sense_is_explained(cluster):
    assert "is not a time" in cluster.packhorse("report", "--since", "yesterday", status=2).stderr
