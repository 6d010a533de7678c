"""/api/v1 over the head's socket, through an HTTP client that is not ours."""

import base64
import http.client
import json
from contextlib import closing

import pytest
from openapi_spec_validator import validate

from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.daemons import head_parts  # noqa: F401  (It registers the routes of the parts.)
from packhorse.head import server  # noqa: F401  (It registers the routes.)
from packhorse.head.api.routing import ROUTES
from packhorse.model.spec.values import MAX_REQUEST_BYTES

ONE_TASK = {"tasks": [{"command": "true"}]}


@pytest.fixture
def call(shared):
    def request(method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = LocalEndpoint(Home(str(shared.home))).open()
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, f"/api/v1{path}", data, headers or {})
            reply = connection.getresponse()
            return reply.status, (json.loads if "json" in reply.headers["Content-Type"] else bytes)(reply.read())

    return request


def test_the_openapi_document_is_valid_and_lists_every_public_route(call):
    status, document = call("GET", "/openapi.json")
    assert status == 200
    validate(document)
    listed = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert listed == {(route.method, route.path) for route in ROUTES if not route.internal}
    assert "command" in document["components"]["schemas"]["TaskSpec"]["required"]


def test_a_job_can_be_built_submitted_and_read(call):
    job = f"/jobs/{call('POST', '/jobs', {'submit': False})[1]['job_id']}"
    task = {"command": ["echo", "{}"], "sweep": {"start": 5, "end": 6}}
    assert call("POST", f"{job}/tasks", task)[1]["task_id"] == 1
    assert call("PATCH", job, {"spec": {"name": "built"}})[0] == 200
    assert call("POST", f"{job}/submit")[0] == 200
    info = call("GET", f"{job}?wait=60")[1]
    assert (info["state"], info["spec"]["name"], info["counts"]["finished"]) == ("Finished", "built", 2)
    (run,) = call("GET", f"{job}/tasks/1/subtasks?after=1&limit=1")[1]
    assert (run["index"], base64.b64decode(run["output"])) == (6, b"6\n")
    assert call("GET", f"{job}/tasks/1/subtasks/1/output") == (200, b"5\n")
    assert call("POST", f"{job}/submit")[0] == 409


def test_a_repeated_idempotency_key_gets_the_first_reply(shared, call):
    first, second = (call("POST", "/jobs", ONE_TASK, {"Idempotency-Key": "once"}) for _ in range(2))
    assert first == second
    assert shared.wait(first[1]["job_id"]).id == call("GET", "/jobs")[1][0]["id"]


BAD_BODIES = {
    "NUL": (rb'{"tasks": [{"command": "a\u0000b"}]}', "NUL"),
    "NUL in a key": (rb'{"spec": {"env": {"a\u0000": "b"}}}', "NUL"),
    "lone surrogate": (rb'{"spec": {"name": "\ud800 x"}}', "surrogate"),
    "not UTF-8": (b'{"spec": {"name": "\xff"}}', "UTF-8"),
    "huge integer": (b'{"spec": {"retries": 1' + b"0" * 30 + b"}}", "retr"),
    "endless integer": (b'{"spec": {"priority": 1' + b"0" * 5000 + b"}}", "priority"),
    "huge float": (b'{"spec": {"runtime": 1e999}}', "runtime"),
    "huge parent": (b'{"spec": {"parent_jobs": [9223372036854775808]}}', "parent"),
    "wrong type": (b'{"tasks": [{"command": 5}]}', "command"),
    "missing field": (b'{"tasks": [{}]}', "command"),
    "unknown field": (b'{"spec": {"priorty": 1}}', "priorty"),
    "not an object": (b"[]", "object"),
    "cut short": (b'{"tasks": [', "truncated"),
    "not JSON": (b"command=true", "JSON"),
    "long text": (b'{"tasks": [{"command": "' + b"x" * 200_000 + b'"}]}', "command"),
}


@pytest.mark.parametrize(("body", "advice"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_refused_with_its_fault_and_makes_no_job(call, body, advice):
    before = [job["id"] for job in call("GET", "/jobs")[1]]
    status, reply = call("POST", "/jobs", body)
    assert (status, advice.lower() in reply["error"].lower()) == (400, True), reply
    assert [job["id"] for job in call("GET", "/jobs")[1]] == before


BAD_CHANGES = {
    "wrong type": b'{"env": 5}',
    "huge integer": b'{"retries": 1' + b"0" * 30 + b"}",
    "unknown field": b'{"nmae": 1}',
    "NUL": rb'{"name": "\u0000"}',
    "deep nesting": b'{"name": ' + b"[" * 5000 + b"]" * 5000 + b"}",
    "past the calendar": b'{"hold_until": "9999-12-31T23:59:59-23:00"}',
}


@pytest.mark.parametrize("spec", BAD_CHANGES.values(), ids=BAD_CHANGES)
def test_a_bad_change_is_refused_and_changes_nothing(call, spec):
    job = f"/jobs/{call('POST', '/jobs', {'submit': False})[1]['job_id']}"
    before = call("GET", job)
    assert call("PATCH", job, b'{"spec": %s}' % spec)[0] == 400
    assert call("GET", job) == before
    call("POST", f"{job}/cancel")


def test_a_body_that_is_too_large_is_refused_unread(call):
    reply = call("POST", "/jobs", b"", {"Content-Length": str(MAX_REQUEST_BYTES + 1)})
    assert reply == (413, {"error": "A request can be at most 64 MiB."})


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/jobs/0", 404),
        ("GET", "/jobs/abc", 404),
        ("GET", "/jobs/" + "9" * 30, 404),
        ("POST", "/jobs/999999/cancel", 404),
        ("GET", "/jobs/999999/tasks/1/subtasks/1/output", 404),
        ("GET", "/nothing", 404),
        ("DELETE", "/jobs", 405),
        ("GET", "/jobs?limit=0", 400),
        ("GET", "/jobs?state=Sleeping", 400),
        ("GET", "/jobs?name=%00", 400),
        ("GET", "/jobs?before=" + "9" * 30, 400),
        ("GET", "/jobs?days=nan", 400),
        ("GET", "/jobs?colour=red", 400),
    ],
)
def test_a_bad_path_or_query_gets_an_error_in_json(call, method, path, status):
    got, reply = call(method, path)
    assert (got, list(reply)) == (status, ["error"])
