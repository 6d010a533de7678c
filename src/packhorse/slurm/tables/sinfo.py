"""The rows of `sinfo`."""

from packhorse.slurm.options import Command
from packhorse.slurm.rows import works
from packhorse.slurm.tables import common

_OWN = (
    works("-a,--all", "Also list the partition LinuxNodes.", "*_ALL"),
    works("-d,--dead", "Only nodes that do not respond."),
    works("-e,--exact", "Group only nodes that are the same in every column, as without it."),
    works("-o,--format=FORMAT", "Columns by letter, as in '%N %t %E'.", "*_FORMAT"),
    works("-O,--Format=FIELD[:[.]WIDTH],...", "Columns by name."),
    works("-F,--future", "The same as without it, since no node is listed before it joins.", "SCONTROL_FUTURE"),
    works("-R,--list-reasons", "The nodes that are out of service, with who took them out, when and why."),
    works("-l,--long", "More columns."),
    works("--noconvert", "Print memory in MB, as without it."),
    works("-N,--Node", "A line for each node in each partition."),
    works("-n,--nodes=NODES", "Only these nodes."),
    works("-h,--noheader", "No header."),
    works("-p,--partition=GROUP,...", "Only these node groups.", "*_PARTITION"),
    works("-T,--reservation", "List the reservations instead."),
    works("-r,--responding", "Only nodes that respond."),
    works("-S,--sort=LETTERS", "Sort by these columns. A minus reverses one.", "*_SORT"),
    works("-t,--states=STATE,...", "Only nodes in these states."),
    works("-s,--summarize", "A line for each partition."),
    works("-i,--iterate=SECONDS", "Print it again and again, with this pause."),
)

COMMAND = Command(
    "sinfo", "", "List partitions, which are node groups, and the states of their nodes.", (*_OWN, *common.LISTING)
)
