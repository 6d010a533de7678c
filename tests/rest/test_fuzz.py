"""Whatever is sent gets a result or a clear refusal. The cluster's fixture also fails on a traceback in its log."""

import json
import random
import re
from urllib.parse import quote

from packhorse.hpcpack.rest import server, views  # noqa: F401
from packhorse.hpcpack.rest.exchange import ENDPOINTS
from tests.rest.helpers import VERSIONED, sweep, xml_pairs

VALUES = ["", " ", "0", "1", "2", "-1", "4001", "2147483648", "9" * 18, "9" * 40, "1.5", "٣", "true", "Node", "Queued"]
VALUES += ["1,2", "1;;", "a\0", "\udcff", "\ud800", "<&'\"", "%", "x" * 1100, "ComputeNodes", "ParametricSweep", "a=b"]
VALUES += ["13/13/2020", "1/2/0001", "0001-01-01T00:00+23:59", "9999-12-31T23:59-23:59", "1-1-1", "9" * 15 + "-0-9"]
FILTERS = [
    "JobState",
    "NodeGroup",
    "ChangeTimeFrom",
    "TaskState",
    "TaskStates",
    "TaskIds",
    "TaskInstanceIds",
    "NodeState",
]
QUERY = ["rowsPerRead", "startRow", "queryId", "asc", "owner", "names", "nodeNames", "jobs", "group", "state", "forced"]
QUERY += ["expandParametric", "Render"]
NAMES = sorted({*views.JOB_NAMES.values(), *views.TASK_NAMES.values(), "Password", ""})


def mangled(chance, data):
    cut = chance.randrange(len(data) + 1)
    return data[:cut] + chance.randbytes(chance.randrange(3)) + data[cut + chance.randrange(4) :]


def random_query(chance):
    def condition():
        return f"{chance.choice(FILTERS)} {chance.choice(['eq'] * 8 + ['ne', ''])} {chance.choice(VALUES)}"

    query = {name: chance.choice(VALUES) for name in chance.sample(QUERY, chance.randrange(3))}
    query |= {name: chance.choice(NAMES) for name in ("sortJobsBy", "sortTasksBy", "sortNodesBy")}
    if chance.random() < 0.5:
        query["$filter"] = chance.choice([" and ", " AND  ", " or "]).join(
            condition() for _ in range(chance.randint(1, 2))
        )
    if chance.random() < 0.2:
        query["properties"] = chance.choice(NAMES + VALUES)
    return "&".join(f"{name}={quote(text, errors='surrogatepass')}" for name, text in query.items())


def random_body(chance):
    values = {chance.choice(NAMES): chance.choice(VALUES) for _ in range(chance.randint(1, 2))}
    value = chance.choice([*VALUES, None, 1e99, [], {}, [[]], True])
    shapes = [[{"Name": name, "Value": text} for name, text in values.items()]] * 6
    shapes += [
        value,
        [value],
        [{"name": value, "value": value}],
        {"Name": value, "Operation": "remove", "NodeNames": value},
    ]
    shapes += ["<Job {}='{}'/>".format(*next(iter(values.items())))]
    body = json.dumps(chance.choice(shapes)).encode()
    if chance.random() < 0.2:
        body = xml_pairs(**{name: text.encode(errors="replace").decode() for name, text in values.items()})
    return mangled(chance, body) if chance.random() < 0.2 else body


def test_no_request_gets_a_server_error(rest):
    chance, statuses = random.Random(1), set()
    # Those that would start work or take a node away are left out, as other tests share the cluster.
    harmless = [each for each in ENDPOINTS if not re.search("submit|requeue|operations/", each.path, re.IGNORECASE)]
    busiest = [each for each in harmless if each.method == "PUT" or each.path.endswith(("/jobs", "/tasks"))]
    for turn in range(1200):
        if turn % 40 == 0:
            job = rest.new(sweep("true", 3), "true")[5:]
        each = chance.choice(chance.choice([harmless, busiest]))
        odd = quote(chance.choice(VALUES), errors="surrogatepass") if chance.random() < 0.1 else ""
        path = re.sub(r"\{\w+\}", odd or "1", each.path.replace("{job_id}", job))
        target = f"{'/WindowsHPC' if each.old else '/hpc'}{path}?{random_query(chance)}"
        body = None if each.method == "GET" else random_body(chance)
        answer = rest.send(each.method, target, body, VERSIONED)
        assert answer.status < 500, (each.method, target, body)
        if answer.status >= 400:
            assert answer.xml[1].text if each.old else answer.json["Message"]
        statuses.add(answer.status)
    assert statuses >= {200, 204, 400, 404}
