import re
from xml.sax.saxutils import quoteattr

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.diagnostics import definitions
from packhorse.diagnostics.calls import Diagnostics
from packhorse.diagnostics.model import NewDiagnosticRun, NewDiagnosticTests
from packhorse.diagnostics.testxml import read_tests
from tests.support.site import Site


class Lab(Diagnostics):
    """A cluster's diagnostics, through the API."""

    def __init__(self, cluster):
        local = LocalEndpoint(Home(str(cluster.home)))
        super().__init__(cluster.client() if isinstance(cluster, Site) else Client(local))
        self.cluster = cluster

    def define(self, alias, more="", **commands):
        """A step's command may be given as (command, its other attributes). WORK stands for the work folder."""
        for step, given in commands.items():
            command, attributes = given if isinstance(given, tuple) else (given, "")
            command = re.sub(r"\bWORK\b", str(self.cluster.work), command)
            more += f"<{step}Step Command={quoteattr(command)} {attributes}/>"
        test = f'<DiagnosticTest Name="{alias}" Alias="{alias}" Company="Lab">{more}</DiagnosticTest>'
        tests, _ = read_tests(f"<DiagnosticTests>{test}</DiagnosticTests>".encode())
        self.add_tests(NewDiagnosticTests(tests=tests, replace=True))

    def begin(self, alias, **request):
        return self.start(NewDiagnosticRun(test_id=definitions.find(self.tests(), alias).id, **request)).id

    def outcome(self, alias, **request):
        run = self.wait(self.begin(alias, **request))
        return run, self.findings(run.id)

    def states(self, run):
        return [self.client.job(each.job_id).state for each in run.jobs]


@pytest.fixture
def lab(tested):
    """`tested` is each module's cluster."""
    made = Lab(tested)
    yield made
    made.client.close()
