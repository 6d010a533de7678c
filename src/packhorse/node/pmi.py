"""PMI-1 and PMI-2, by which the ranks of MPICH and its kin find each other. This is one node's server, without I/O.

Ranks put keys and meet at a barrier, after which all can get them. Only the barrier involves other nodes.
"""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from packhorse.model.protocol.pmi import MAX_FENCE_BYTES, Aborted, Entered, Fence, Left, World, blocks_of

MAX_VALUE_BYTES = 1024
_MAX_REQUEST_BYTES = 64 * 1024
_ENTRY_BYTES = 128
"""What a key costs beyond its text."""
_LENGTH_DIGITS = 6
_MAPPING = "PMI_process_mapping"
_WORD = re.compile(r"([^ =]+)=([^ ]*)")
_FIELD = re.compile(r"([^;=]+)=((?:[^;]|;;)*);")
_decode_puts = msgspec.msgpack.Decoder(dict[str, str]).decode

Fields = dict[str, str]


class Reply(Struct):
    rank: int
    data: bytes


class Tell(Struct):
    """It must be on its way to srun before a Reply that follows it lets the rank go on."""

    rank: int
    news: Entered | Left | Aborted


Effect = Reply | Tell | Fence


class _ProtocolError(Exception):
    pass


class PmiCore:
    def __init__(self, world: World, node: int) -> None:
        self._name, self._size, places = world.name, world.size, world.places()
        self._local_size, self._mapping = places.count(node), process_mapping(places)
        self._short_mapping = process_mapping(pattern_of(places))
        self._pending: dict[int, bytes] = {}
        self._versions: dict[int, int] = {}
        """Of the ranks between `init` and `finalize`."""
        self._in_barrier: dict[int, Fields] = {}
        self._forget()

    def _forget(self) -> None:
        self._keys: Fields = {_MAPPING: self._short_mapping} if self._short_mapping else {}
        self._fresh: Fields = {}
        """The keys that other nodes have yet to see."""
        self._of_node: Fields = {}
        self._awaiting: dict[int, Fields] = {}
        """The requests for a key of the node that nobody has put yet."""
        self._stored_bytes = 0

    def feed(self, rank: int, data: bytes) -> list[Effect]:
        self._pending[rank] = self._pending.get(rank, b"") + data
        effects: list[Effect] = []
        try:
            while (request := self._next_request(rank)) is not None:
                effects += self._answer_2(rank, request) if self._is_2(rank) else self._answer_1(rank, request)
        except (_ProtocolError, KeyError, ValueError) as error:
            self._pending[rank] = b""
            problem = str(error) if isinstance(error, _ProtocolError) else "it sent a request that is not PMI."
            effects.append(Tell(rank, Aborted(1, problem)))
        return effects

    def release(self, data: list[bytes]) -> list[Effect]:
        """End the barrier, given the data of each node's Fence."""
        for part in data:
            self._keys |= _decode_puts(part)
        waiting, self._in_barrier = self._in_barrier, {}
        return [
            _reply_2(rank, request) if self._is_2(rank) else _reply_1(rank, "barrier_out")
            for rank, request in waiting.items()
        ]

    def _is_2(self, rank: int) -> bool:
        return self._versions.get(rank) == 2

    def _next_request(self, rank: int) -> Fields | None:
        """Version 1 has lines of words. Version 2 has a length, and then fields that end in a semicolon."""
        pending = self._pending[rank]
        if self._is_2(rank):
            start = _LENGTH_DIGITS
            end = start + abs(int(pending[:start])) if len(pending) >= start else start
        else:
            start, end = 0, pending.find(b"\n") + 1 or len(pending) + 1
        if end > _MAX_REQUEST_BYTES:
            raise _ProtocolError(f"it sent a PMI request of more than {_MAX_REQUEST_BYTES // 1024} KiB.")
        if end > len(pending):
            return None
        text, self._pending[rank] = pending[start:end].decode("latin-1"), pending[end:]
        if self._is_2(rank):
            return {name: value.replace(";;", ";") for name, value in _FIELD.findall(text)}
        words, has_value, value = text[:-1].partition(" value=")  # It is last, and may hold spaces.
        return dict(_WORD.findall(words)) | ({"value": value} if has_value else {})

    def _answer_1(self, rank: int, request: Fields) -> Iterator[Effect]:
        match request.get("cmd") or request["mcmd"]:
            case "initack":  # It has come through a port.
                for line in ("initack", f"set size={self._size}", f"set rank={rank}", "set debug=0"):
                    yield _reply_1(rank, line)
            case "init":
                version = 2 if request["pmi_version"] == "2" else 1
                if rank not in self._versions:
                    yield Tell(rank, Entered())
                self._versions[rank] = version
                yield _reply_1(rank, f"response_to_init pmi_version={version} pmi_subversion={version % 2} rc=0")
            case "abort":
                yield Tell(rank, Aborted(int(request.get("exitcode", 1))))
            case _ if rank not in self._versions:
                raise _ProtocolError("it used PMI before `init`.")
            case "get_maxes":
                yield _reply_1(rank, f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_BYTES}")
            case "get_appnum":
                yield _reply_1(rank, "appnum rc=0 appnum=0")
            case "get_universe_size":
                yield _reply_1(rank, f"universe_size rc=0 size={self._size}")
            case "get_my_kvsname":
                yield _reply_1(rank, f"my_kvsname rc=0 kvsname={self._name}")
            case "put":
                self._put(request, self._keys, self._fresh)
                yield _reply_1(rank, "put_result rc=0 msg=success")
            case "get" if request["key"] in self._keys:
                yield _reply_1(rank, f"get_result rc=0 msg=success value={self._keys[request['key']]}")
            case "get":
                yield _reply_1(rank, "get_result rc=-1 msg=not_found value=unknown")
            case "barrier_in":
                yield from self._enter_barrier(rank, request)
            case "finalize":
                yield self._leave(rank)
                yield _reply_1(rank, "finalize_ack")
            case "publish_name" | "unpublish_name" | "lookup_name" as command:
                yield _reply_1(rank, f"{command.removesuffix('_name')}_result rc=1 msg=not_supported")
            case command:
                raise _unsupported(command)

    def _answer_2(self, rank: int, request: Fields) -> Iterator[Effect]:
        match request["cmd"]:
            case "fullinit":
                place = {"rank": str(rank), "size": str(self._size), "appnum": "0"}
                modes = {"debugged": "FALSE", "pmiverbose": "FALSE"}
                yield _reply_2(rank, request, {"pmi-version": "2", "pmi-subversion": "0", **place, **modes})
            case "job-getid":
                yield _reply_2(rank, request, {"jobid": self._name})
            case "kvs-put":
                self._put(request, self._keys, self._fresh)
                yield _reply_2(rank, request)
            case "kvs-get":
                yield _reply_2(rank, request, _found(self._keys.get(request["key"])))
            case "kvs-fence":
                yield from self._enter_barrier(rank, request)
            case "info-getjobattr":
                attributes = {_MAPPING: self._mapping or None, "universeSize": str(self._size)}
                yield _reply_2(rank, request, _found(attributes.get(request["key"])))
            case "info-putnodeattr":
                self._put(request, self._of_node)
                yield _reply_2(rank, request)
                for other in [each for each, asked in self._awaiting.items() if asked["key"] == request["key"]]:
                    yield _reply_2(other, self._awaiting.pop(other), _found(request["value"]))
            case "info-getnodeattr" if request["key"] not in self._of_node and request.get("wait") == "TRUE":
                self._awaiting[rank] = request
            case "info-getnodeattr":
                yield _reply_2(rank, request, _found(self._of_node.get(request["key"])))
            case "abort":
                yield Tell(rank, Aborted(1, "it called MPI_Abort."))  # This version does not pass on the code.
            case "finalize":
                yield self._leave(rank)
                yield _reply_2(rank, request)
            case "name-publish" | "name-unpublish" | "name-lookup":
                yield _reply_2(rank, request, {"rc": "1", "errmsg": "not supported"})
            case command:
                raise _unsupported(command)

    def _put(self, request: Fields, *tables: Fields) -> None:
        key, value = request["key"], request["value"]
        old = tables[0].get(key)
        self._stored_bytes += len(value) + (len(key) + _ENTRY_BYTES if old is None else -len(old))
        if self._stored_bytes > MAX_FENCE_BYTES * self._local_size / self._size:
            raise _ProtocolError(f"its node's ranks published more than their part of {MAX_FENCE_BYTES // 2**20} MiB.")
        for table in tables:
            table[key] = value

    def _enter_barrier(self, rank: int, request: Fields) -> Iterator[Effect]:
        if rank in self._in_barrier:
            raise _ProtocolError("it entered a PMI barrier twice.")
        self._in_barrier[rank] = request
        if len(self._in_barrier) == self._local_size:
            fresh, self._fresh = self._fresh, {}
            yield Fence(None, msgspec.msgpack.encode(fresh))

    def _leave(self, rank: int) -> Tell:
        del self._versions[rank]
        if not self._versions:  # The ranks may be scripts that go on to another program.
            self._forget()
        return Tell(rank, Left())


def process_mapping(places: list[int]) -> str:
    """Which ranks share a node. Empty if that is too long to tell, and MPI must work it out from host names."""
    mapping = "(vector," + ",".join(f"({first},{count},{each})" for first, count, each in blocks_of(places)) + ")"
    return mapping if len(mapping) < MAX_VALUE_BYTES else ""


def pattern_of(places: list[int]) -> list[int]:
    """The first round of a cyclic layout, which MPI repeats. Intel's does so only under version 1."""
    last = max(places)
    lap = next((lap for lap in range(1, len(places)) if (places[lap - 1], places[lap]) == (last, 0)), len(places))
    return places[:lap] if places[lap:] == places[: len(places) - lap] else places


def _found(value: str | None) -> Fields:
    return {"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}


def _unsupported(command: str) -> _ProtocolError:
    return _ProtocolError(f"it asked PMI for {command[:40]!a}, which srun does not offer. Use mpiexec.")


def _reply_1(rank: int, line: str) -> Reply:
    return Reply(rank, f"cmd={line}\n".encode("latin-1"))


def _reply_2(rank: int, request: Fields, answer: Fields | None = None) -> Reply:
    thread = {"thrid": request["thrid"]} if "thrid" in request else {}
    fields = {"cmd": f"{request['cmd']}-response", **thread, "rc": "0", **(answer or {})}
    body = "".join(f"{name}={value.replace(';', ';;')};" for name, value in fields.items())
    return Reply(rank, f"{len(body):<{_LENGTH_DIGITS}}{body}".encode("latin-1"))
