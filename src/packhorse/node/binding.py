"""Which hardware threads a rank of a step is bound to."""

from collections.abc import Sequence

from packhorse.model.protocol.messages import Core
from packhorse.model.spec.values import Binding, BindingLevel


def cpus(binding: Binding, own: Sequence[Core], of_job: Sequence[Core], local_id: int) -> set[int]:
    if binding.cpu_lists:
        return set(binding.cpu_lists[local_id % len(binding.cpu_lists)])
    if binding.level is BindingLevel.THREADS:
        return {core.cpus[0] for core in own}
    if binding.level is BindingLevel.SOCKETS:
        sockets = {core.socket for core in own}
        own = [core for core in of_job if core.socket in sockets]
    return {cpu for core in own or of_job for cpu in core.cpus}
