"""Every option and input variable of Slurm's commands, each in one row that says how it is treated.

The parser, `--help` and the reference all read these rows. `slurm/rows.py` says how one is written. `job`,
`timing`, `layout` and `common` hold the rows that several commands share, and each other module is one command's.
"""
