"""Which of a machine's cores a node offers."""

from packhorse.model.protocol.messages import Core


def offered(physical: list[Core], count: int, position: int = 0) -> tuple[Core, ...]:
    """Physical cores if there are enough, else hardware threads, which repeat if even those are too few.

    Node managers that share the machine pass their `position`, so that they take different cores while there are any.
    """
    threads = [Core(cpu, core.socket, (cpu,)) for core in physical for cpu in core.cpus]
    real = physical if count <= len(physical) else threads
    chosen = [real[(position * count + index) % len(real)] for index in range(count)]
    if count > len(real):
        chosen = [Core(index, core.socket, core.cpus) for index, core in enumerate(chosen)]
    return tuple(sorted(chosen, key=lambda core: core.id))
