"""Users and projects as Slurm's associations. Nobody has to make one: it follows from jobs and quotas."""

from packhorse.client.calls import Client
from packhorse.client.quotas import list_quotas
from packhorse.model.api.accounts import Association
from packhorse.model.quotas import EACH, PROJECT, USER, Quota, default_for


class Associations:
    def __init__(self, client: Client) -> None:
        known = client.transport.call("GET", "/associations", list[Association])
        self._quotas = {each.subject: each.effective for each in list_quotas(client)}
        self.uses = {each.user: each.use for each in known}
        members = (user for quota in self._quotas.values() for user in quota.members or ())
        self.users = sorted({*self.uses, *members, *self._with_quotas(USER)} - {EACH})
        used = (project for each in known for project in each.projects)
        self.projects = sorted({*used, *self._with_quotas(PROJECT)} - {"", EACH})

    def quota(self, subject: str) -> Quota:
        return self._quotas.get(subject) or self._quotas.get(default_for(subject)) or Quota()

    def projects_of(self, user: str) -> list[str]:
        """Those that the user may name, as far as they are known."""
        members = {project: self.quota(PROJECT + project).members for project in self.projects}
        return [project for project, listed in members.items() if listed is None or {user, EACH}.intersection(listed)]

    def fair_share(self, user: str) -> float:
        """The share of the users who have used as much or more. It is 1 for whoever goes first."""
        own = self.uses.get(user, 0)
        return sum(self.uses.get(other, 0) >= own for other in self.users) / len(self.users)

    def _with_quotas(self, prefix: str) -> list[str]:
        return [subject.removeprefix(prefix) for subject in self._quotas if subject.startswith(prefix)]
