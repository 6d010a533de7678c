"""Follows a step from its start until its tasks have ended and all their output has arrived."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue

from packhorse.client.retry import patiently
from packhorse.client.stdio.fences import Breach, Fences
from packhorse.client.stdio.streams import Audience, NodeStreams
from packhorse.model import api, text
from packhorse.model.errors import NotFound, PackhorseError, WrongState
from packhorse.model.protocol import streams
from packhorse.model.protocol.messages import Outcome, StepStreams
from packhorse.model.spec.signals import PASSED_ON
from packhorse.slurm.allocations import Invocation, Signals
from packhorse.slurm.commands.srun_console import Console, raw_terminal, window_size

_POLL_SECONDS = 30


class Follower(Audience):
    """Other threads and signal handlers only queue work, which the main thread does."""

    def __init__(self, call: Invocation, job_id: int, step_id: str, step: api.StepInfo, console: Console) -> None:
        places = [task.node for task in step.tasks]
        purpose = StepStreams(int(step_id), int(step.variables.get(streams.RESTARTS_VARIABLE, 0)))
        self._client, self._job_id, self._step_id, self._places = call.client, job_id, step_id, places
        self._console, self._call = console, call
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        ranks: dict[str, list[int]] = {}
        for rank, node in enumerate(places):
            ranks.setdefault(node, []).append(rank)
        self._nodes = {
            node: NodeStreams(call.client, job_id, purpose, node, own, console.feed, self)
            for node, own in ranks.items()
        }
        self._streaming = set(ranks)
        self._statuses: dict[int, int] = {}
        """By rank, in the form of wait(2)."""
        self._tasks = step.tasks
        """As the head last showed them."""
        self._over = self._stopping = self._stopped_by_others = self._kill_on_bad_exit = False
        self._fences, self._fences_lock = Fences(places), threading.Lock()
        self._breach: Breach | None = None
        """Why the MPI program has been ended, if it has."""
        self._own_status = 0
        self._held_back: list[str] | None = None
        """Complaints that wait for the terminal to leave raw mode."""

    def run(self, signals: Signals, *, terminal: bool, kill_on_bad_exit: bool) -> int:
        """Returns the worst of the tasks' statuses, in the form of wait(2)."""
        self._kill_on_bad_exit, self._held_back = kill_on_bad_exit, [] if terminal else None

        def on_signal(number: int) -> None:
            signals.note(number)
            # An interactive shell would ignore the polite signal.
            self._work.put(partial(self._interrupt, force=terminal or len(signals.received) > 1))

        with ExitStack() as stack:
            stack.callback(setattr, signals, "listener", signals.listener)
            signals.listener = on_signal
            for number in PASSED_ON:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, lambda number, _: self._work.put(partial(self._pass_on, number)))
            if signals.received:
                self._interrupt(force=True)
            if terminal:
                stack.enter_context(raw_terminal())
                signal.signal(signal.SIGWINCH, lambda *_: self._work.put(self._resize))
                self._resize()
            for node in self._nodes.values():
                node.start()
            self._console.feed.start(self._wake_nodes)
            threading.Thread(target=self._watch, daemon=True).start()
            while self._streaming or not self._over:
                self._work.get()()
        held_back, self._held_back = self._held_back or [], None
        for complaint in held_back:
            self._complain(complaint)
        return self._conclude()

    # From the threads of the nodes.

    def write(self, rank: int, stream: streams.Stream, data: bytes) -> None:
        if stream != streams.FROM_MPI:
            self._output(partial(self._console.write, rank, stream, data))
            return
        with self._fences_lock:
            released = self._fences.hear(rank, data)
        if released:
            self._wake_nodes()
        self._work.put(self._look_for_breach)

    def take_for_mpi(self, rank: int, offset: int) -> bytes | None:
        with self._fences_lock:
            return self._fences.take(rank, offset)

    def task_ended(self, ended: streams.Ended) -> None:
        self._output(partial(self._console.flush, ended.rank))
        self._work.put(partial(self._record, ended))

    def node_done(self, node: str, problem: str) -> None:
        self._work.put(partial(self._close_node, node, problem))

    def _output(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._work.put(partial(self._lose_output, error))

    def _wake_nodes(self) -> None:
        for node in self._nodes.values():
            node.wake()

    def _watch(self) -> None:
        ask = partial(self._client.step, self._job_id, self._step_id, _POLL_SECONDS)
        try:
            while not (step := patiently(ask, self._call.say)).ended:
                self._work.put(partial(self._hear_head, step.tasks))
            self._work.put(partial(self._hear_head, step.tasks))
        except NotFound:  # It went with its job.
            pass
        except PackhorseError as error:
            self._work.put(partial(self._complain, str(error)))
        finally:
            self._work.put(self._finish)

    # In the main thread.

    def _hear_head(self, tasks: list[api.RankInfo]) -> None:
        """A task's end is reported when its node tells of it, after its output. A lost node never will."""
        self._tasks = tasks
        for rank, task in enumerate(tasks):
            if task.ended:
                self._console.feed.drop(rank)
                if task.exit_code != 0 and self._kill_on_bad_exit and not self._stopping:
                    self._cancel(force=True)

    def _finish(self) -> None:
        self._over = True
        for node in self._nodes.values():
            node.finish()

    def _close_node(self, node: str, problem: str) -> None:
        self._streaming.discard(node)
        if problem:
            self._complain(f"{node}: output may be missing: {problem}")
            self._own_status = self._own_status or 256

    def _record(self, ended: streams.Ended) -> None:
        self._console.feed.drop(ended.rank)
        code, message = ended.exit_code, text.unescape(ended.message)
        self._statuses[ended.rank] = status = ended.signal or (1 if code is None else code) % 256 * 256
        if len(self._statuses) == 1 and (seconds := int(self._call.arguments.values.get("wait", 0))):
            timer = threading.Timer(seconds, self._work.put, [partial(self._stop_waiting, seconds)])
            timer.daemon = True
            timer.start()
        self._stopped_by_others |= ended.outcome is Outcome.STOPPED and not self._stopping
        if self._own_status == signal.SIGPIPE or self._breach:
            return
        subject = f"{self._places[ended.rank]}: task {ended.rank}"
        if message and ended.outcome is not Outcome.EXITED:
            self._complain(f"{subject}: {message}")
        if status:
            how = signal.strsignal(status) if ended.signal else f"Exited with exit code {status // 256}"
            self._complain(f"{subject}: {how}")
            if self._kill_on_bad_exit and not self._stopping:
                self._cancel(force=True)
        if ended.outcome not in (Outcome.STOPPED, Outcome.TIMED_OUT):  # Then the others have a grace period to use.
            with self._fences_lock:
                self._fences.rank_ended(ended.rank)
            self._look_for_breach()

    def _stop_waiting(self, seconds: int) -> None:
        if len(self._statuses) < len(self._places) and not self._stopping:
            self._complain(f"First task exited {seconds}s ago")
            self._cancel(force=True)

    def _look_for_breach(self) -> None:
        """The other ranks of an MPI program would wait for ever. The step takes the status of the one at fault."""
        if (breach := self._fences.breach) and not self._stopping:
            self._breach, status = breach, self._statuses.get(breach.rank, 0)
            self._own_status = (status if breach.exit_code is None else breach.exit_code % 256 * 256) or 256
            self._complain(f"{self._places[breach.rank]}: task {breach.rank}: {breach.problem} Ending the step.")
            self._cancel(force=True)

    def _conclude(self) -> int:
        for rank in range(len(self._places)):
            if rank not in self._statuses:
                with suppress(OSError):
                    self._console.flush(rank)
                task = self._tasks[rank]
                message = task.error_message or ("it never started, or was lost." if task.exit_code is None else "")
                self._record(streams.Ended(rank, Outcome.LOST, task.exit_code, task.signal, message))
                self._stopped_by_others |= not task.ended
                if task.exit_code == 0 and not self._own_status:  # Its node tells of its end after its last byte.
                    self._close_node(task.node, f"the node no longer has the streams of task {rank}.")
        if self._stopped_by_others:
            with suppress(PackhorseError):
                reason = self._client.job(self._job_id).error_message
                self._call.say(f"Job step aborted. {reason}".strip())
        return self._own_status or max(self._statuses.values(), key=exit_code)

    def _lose_output(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._own_status = signal.SIGPIPE
        else:
            self._complain(f"Cannot write the tasks' output: {error.strerror}")
            self._own_status = 256
        self._cancel(force=True)

    def _interrupt(self, *, force: bool) -> None:
        if self._held_back is None:
            advice = "" if force else "; interrupt again to skip the grace period"
            self._call.say(f"Canceling StepId={self._job_id}.{self._step_id}{advice}")
        self._cancel(force=force)

    def _pass_on(self, number: int) -> None:
        how = api.JobSignal(signal=number, step=self._step_id)
        with suppress(NotFound, WrongState):  # The step has ended.
            patiently(partial(self._client.signal_job, self._job_id, how), self._call.say)

    def _cancel(self, *, force: bool) -> None:
        self._stopping = True
        with suppress(NotFound):
            patiently(partial(self._client.cancel_step, self._job_id, self._step_id, force=force), self._call.say)

    def _resize(self) -> None:
        self._nodes[self._places[0]].resize(streams.Resize(0, *window_size()))

    def _complain(self, complaint: str) -> None:
        if self._held_back is None:
            self._call.complain(complaint)
        else:
            self._held_back.append(complaint)


def exit_code(wait_status: int) -> int:
    """As a shell would give it."""
    return wait_status // 256 or (wait_status and 128 + wait_status)
