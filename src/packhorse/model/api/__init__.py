"""The bodies, queries and replies of /api/v1, by topic. A class's name is its name in the OpenAPI document.

Those of the everyday routes are gathered here. Every command pays for loading them, so the other topics are imported
only by the code that needs them.
"""
# ruff: noqa: F403

from packhorse.model.api.access import *
from packhorse.model.api.cluster import *
from packhorse.model.api.common import *
from packhorse.model.api.jobs import *
from packhorse.model.api.nodes import *
from packhorse.model.api.steps import *
