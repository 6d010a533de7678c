#!/bin/sh
# Estimates pi on a throw-away cluster of two nodes, with a task of each kind that a typical job has.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
export PACKHORSE_HOME="$work/cluster" PACKHORSE_SYSTEM_DIR="$work/none"
unset CCP_SCHEDULER
trap 'packhorse down; rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

packhorse up --nodes 2 --cores 1
id=$(job new /jobname:pi /faildependenttasks | cut -d' ' -f4)
add() { job add "$id" /workdir:"$work" /env:EXAMPLE="$here" "$@"; }

# Each node gets its own copy of the program before any other task runs there, and loses it as it leaves the job.
add /name:prepare /type:NodePrep 'mkdir "$PACKHORSE_NODE" && cp "$EXAMPLE/sample.py" "$PACKHORSE_NODE"'
add /name:sample /parametric:1-40 '/stdout:sample-**.txt' 'python "$PACKHORSE_NODE/sample.py" *'
add /name:combine /depend:sample 'python "$EXAMPLE/combine.py" sample-*.txt'
add /name:release /type:NodeRelease 'rm -r "$PACKHORSE_NODE"'

job submit /id:"$id"
packhorse wait "$id"
echo
packhorse show "$id"
echo
packhorse logs "$id"
