import hashlib
import sys

from packhorse.diagnostics.model import NodeFinding, Verdict
from packhorse.diagnostics.probing import Probe, built_in, by_majority, concluded, number, text

_NOBODY = 65_534


@built_in(
    9,
    "System",
    "Same User Ids",
    number("first", "Ids below this are the system's own, and may differ.", 1000),
    text("users", "Accounts to compare too, such as those that a directory does not list, with commas between."),
    judge=by_majority,
)
def userids(probe: Probe) -> NodeFinding:
    """Each account and group has the same ids on every node."""
    if sys.platform == "win32":
        return NodeFinding(Verdict.NO_RESULT, "Windows has no user ids.")
    import grp
    import pwd

    ordinary, problems = range(int(probe.values["first"]), 2**32), []
    users = [user for user in pwd.getpwall() if user.pw_uid in ordinary and user.pw_uid != _NOBODY]
    for name in probe.names("users"):
        try:
            users.append(pwd.getpwnam(name))
        except KeyError:
            problems.append(f"It has no account {name}.")
    groups = [group for group in grp.getgrall() if group.gr_gid in ordinary and group.gr_gid != _NOBODY]
    facts = {f"User {user.pw_name}": f"uid {user.pw_uid}, gid {user.pw_gid}" for user in users}
    facts |= {f"Group {group.gr_name}": f"gid {group.gr_gid}" for group in groups}
    if len(listed := repr(sorted(facts.items())).encode()) > probe.allowance // 2:  # Or it could not be delivered.
        facts = {"The digest of all accounts and groups": hashlib.sha256(listed).hexdigest()[:12]}
    return concluded(problems, facts=facts)
