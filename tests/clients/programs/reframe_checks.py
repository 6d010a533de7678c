import reframe
from reframe.core.builtins import sanity_function
from reframe.utility import sanity


class Check(reframe.RunOnlyRegressionTest):
    valid_systems = valid_prog_environs = ["*"]
    time_limit = "2m"

    @sanity_function
    def succeeded(self):
        return sanity.assert_eq(self.job.state, "COMPLETED")


@reframe.simple_test
class EveryNode(Check):
    executable = "printenv SLURMD_NODENAME"
    num_tasks, num_tasks_per_node, num_tasks_per_core = 0, 1, 1

    @sanity_function
    def succeeded(self):
        return sanity.assert_eq(sanity.sorted(sanity.extractall(r"node\d", self.stdout)), ["node1", "node2"])


@reframe.simple_test
class Fails(Check):
    executable = "sh -c 'exit 3'"
    num_cpus_per_task, use_multithreading = 2, False


@reframe.simple_test
class Canceled(Check):
    executable = "sh -c 'scancel $SLURM_JOB_ID; sleep 600'"
