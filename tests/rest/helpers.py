"""A client that behaves as HPC Pack's do: Basic authentication, and one connection for a whole run."""

import base64
import json
from http.client import HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.cluster import wait_until

COMMON = "http://schemas.microsoft.com/HPCS2008R2/common"
SCALARS = "http://schemas.microsoft.com/2003/10/Serialization/"
VERSIONED = {"api-version": "2012-11-01.4.0"}


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def xml(self):
        return ElementTree.fromstring(self.body)


def pairs(**values):
    return [{"Name": name, "Value": str(value)} for name, value in values.items()]


def xml_pairs(**values):
    items = (
        f"<Property><Name>{name}</Name><Value>{escape(str(text))}</Value></Property>" for name, text in values.items()
    )
    return f'<ArrayOfProperty xmlns="{COMMON}">{"".join(items)}</ArrayOfProperty>'.encode()


def by_name(listed):
    return {pair["Name"]: pair["Value"] for pair in listed}


def xml_by_name(element):
    return {name.text: value.text or "" for name, value in element.iter(f"{{{COMMON}}}Property")}


class Rest:
    def __init__(self, address, context, user, token):
        self.user, self.connection = user, HTTPSConnection(address, context=context, timeout=60)
        credentials = base64.b64encode(f"{user}:{token}".encode()).decode()
        self.headers = {"Authorization": f"Basic {credentials}"} if token else {}

    def close(self):
        self.connection.close()

    def send(self, method, path, body=None, headers=None, **query):
        """A path that does not begin with a slash is under /hpc. A body that is not bytes goes as JSON."""
        path = path if path.startswith("/") else f"/hpc/{path}"
        query = {"$filter" if name == "filter" else name: value for name, value in query.items()}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        self.connection.request(method, f"{path}?{urlencode(query)}".rstrip("?"), data, self.headers | (headers or {}))
        with self.connection.getresponse() as response:
            return Answer(response.status, response.headers, response.read())

    def ask(self, method, path, body=None, status=200, **more):
        answer = self.send(method, path, body, **more)
        assert answer.status == status, answer
        return answer

    def get(self, path, **query):
        return by_name(self.ask("GET", path, **query).json)

    def rows(self, path, **query):
        return [by_name(row["Properties"]) for row in self.ask("GET", path, **query).json]

    def do(self, path, body=None, method="POST", **query):
        assert self.ask(method, path, body, 204, **query).body == b""

    def put(self, path, **values):
        self.do(path, pairs(**values), "PUT")

    def refusal(self, method, path, body=None, status=400, **more):
        return self.ask(method, path, body, status, **more).json["Message"]

    def new(self, *tasks, **values):
        """Returns the job's path. A task is its command line, or its properties."""
        job = f"jobs/{self.ask('POST', 'jobs', pairs(**values)).json}"
        for task in tasks:
            self.ask("POST", f"{job}/tasks", pairs(**{"CommandLine": task} if isinstance(task, str) else task))
        return job

    def submit(self, *tasks, **values):
        self.do(f"{(job := self.new(*tasks, **values))}/submit")
        return job

    def reach(self, path, *states):
        wait_until(lambda: self.get(path, properties="State")["State"] in states, f"{path} to be {states}", 30)
        return self.get(path)


def sweep(command, end, **more):
    return {"CommandLine": command, "Type": "ParametricSweep", "StartValue": 1, "EndValue": end, **more}
