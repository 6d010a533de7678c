"""Plots a study of train.py: python plot.py JOB"""

import sys

import packhorse

with packhorse.Cluster() as cluster:
    runs = cluster.job(int(sys.argv[1])).to_pandas(where="state=Finished")

axes = runs.pivot(index="gamma", columns="cost", values="accuracy").plot(logx=True, marker="o", ylabel="accuracy")
axes.figure.savefig("accuracy.png")
