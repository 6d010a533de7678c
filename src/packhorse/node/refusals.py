"""Why a task cannot start, in the same words on every system."""

from collections.abc import Collection

from packhorse.model.spec.desktops import Seat

SESSION_WORDS = {
    Seat.CONSOLE: ("HPC_ATTACHTOCONSOLE", "console session"),
    Seat.REMOTE: ("HPC_ATTACHTOSESSION", "remote desktop session"),
}


class LaunchError(Exception):
    """A task cannot start. The text names the path and the cause."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def no_session(seat: Seat, user: str, owners: Collection[str]) -> LaunchError:
    """`owners` has one entry for each graphical session of that kind on the node."""
    (variable, session), names = SESSION_WORDS[seat], ", ".join(sorted(set(owners)))
    found = f"The only one there belongs to {names}" if len(owners) == 1 else f"Those there belong to {names}"
    return LaunchError(
        f"{variable} is TRUE, but {user} has no {session} on this node. {found if owners else 'Nobody has'}."
    )
