"""Lets MPICH's ranks keep the GPUs and the display of their own node.

Its launcher, Hydra, would lay the whole environment of `mpiexec` over theirs. So it is told to pass on nothing, and the
agent carries that environment instead, less what is true of the first node only.
"""

from packhorse.model.spec.desktops import SESSION_VARIABLES
from packhorse.model.spec.values import Variables
from packhorse.node import gpus

PASSING_NOTHING = {"HYDRA_ENV": "none"}

_OF_ONE_NODE = frozenset((gpus.VISIBLE, gpus.OWN, *gpus.SLURM_VARIABLES, *SESSION_VARIABLES, *PASSING_NOTHING))


def portable(variables: Variables) -> Variables:
    """Those of the agent's variables that hold on another node too."""
    return {name: value for name, value in variables.items() if name not in _OF_ONE_NODE}
