"""PMIx, by which the ranks of Open MPI find each other, through the system's libpmix. It is loaded only in a server."""

import ctypes
import itertools
import os
import re
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Protocol

from packhorse.model.protocol import pmi
from packhorse.node.mpi import PMIX_SERVER

LIBRARY = "libpmix.so.2"
_DONE_ALREADY = -157
_STRING, _UINT32, _RANK, _REGEX = 3, 14, 40, 49
_MODULE_SLOTS = 64
_SETTINGS = {"PMIX_MCA_gds": "hash", "HWLOC_COMPONENTS": "no_os,stop", "HWLOC_PLUGINS_PATH": ""}
"""Its shared-memory stores need clients of its own version. It would also spend long on a topology that none needs."""


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", c_uint32))


_Info = ctypes.c_uint64 * 69
_Processes = POINTER(_Process)
_OnClient = CFUNCTYPE(c_int, _Processes)  # Each of these names only as many arguments as it reads.
_OnAbort = CFUNCTYPE(c_int, _Processes, c_void_p, c_int)
_OnFence = CFUNCTYPE(c_int, _Processes, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
_OnFree = CFUNCTYPE(None, c_void_p)
_Release = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, _OnFree, c_void_p)


class PmixError(Exception):
    pass


class Host(Protocol):
    """Called from the library's thread."""

    def tell(self, rank: int, news: pmi.News) -> None: ...

    def fence(self, fence: pmi.Fence, release: Callable[[list[bytes]], None]) -> None: ...


class Pmix:
    def __init__(self, world: pmi.World, nodes: list[str], node: int, folder: str, host: Host) -> None:
        """`node` is this one's position in `nodes`. `folder` is for the ranks' files, if there is one."""
        self._host, self._size, self._name = host, world.size, world.name.encode()
        self._lent: dict[int, bytes] = {}
        """The data that the library has yet to finish with."""
        self._tokens = itertools.count(1)
        self._on_free = _OnFree(self._lent.pop)
        self._callbacks = (
            _OnClient(lambda process: self._tell(process[0].rank, pmi.Entered())),
            _OnClient(lambda process: self._tell(process[0].rank, pmi.Left())),
            _OnAbort(lambda process, _, code: self._tell(process[0].rank, pmi.Aborted(code))),
            _OnFence(self._fence),
        )
        os.environ.update(_SETTINGS)
        try:
            self._library = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)
            self._load_info = self._library.PMIx_Info_load
        except (OSError, AttributeError):
            raise PmixError(f"it needs PMIx, and its node lacks {LIBRARY} of version 4.2 or later.") from None
        module = (c_void_p * _MODULE_SLOTS)(*(ctypes.cast(each, c_void_p) for each in self._callbacks))
        own = {"pmix.hname": nodes[node], "pmix.srv.nspace": PMIX_SERVER, "pmix.srvr.tmpdir": folder or "/tmp"}
        self._call("server_init", module, *self._infos(own | {"pmix.srv.rank": (_RANK, byref(c_uint32(0)))}))
        ranks: list[list[int]] = [[] for _ in nodes]
        for rank, place in enumerate(world.places()):
            ranks[place].append(rank)
        self._register(nodes, ranks, len(ranks[node]), folder)
        for rank in ranks[node]:
            self._call("server_register_client", self._process(rank), os.getuid(), os.getgid(), None, None, None)
        self.port = self._find_port(ranks[node][0])

    def _register(self, nodes: list[str], ranks: list[list[int]], local_size: int, folder: str) -> None:
        node_map, rank_map = c_void_p(), c_void_p()
        self._call("generate_regex", ",".join(nodes).encode(), byref(node_map))
        self._call("generate_ppn", ";".join(",".join(map(str, each)) for each in ranks).encode(), byref(rank_map))
        facts = {
            **dict.fromkeys(("pmix.univ.size", "pmix.job.size", "pmix.max.size"), self._size),
            **dict.fromkeys(("pmix.tmpdir", "pmix.nsdir") if folder else (), folder),
            "pmix.nmap": (_REGEX, node_map),
            "pmix.pmap": (_REGEX, rank_map),
        }
        self._call("server_register_nspace", self._name, local_size, *self._infos(facts), None, None)

    def _find_port(self, rank: int) -> int:
        variables = POINTER(c_char_p)()
        self._call("server_setup_fork", self._process(rank), byref(variables))
        for variable in itertools.takewhile(bool, (variables[position] for position in itertools.count())):
            if found := re.fullmatch(rb"PMIX_SERVER_URI.*tcp4://127\.0\.0\.1:(\d+)", variable):
                return int(found[1])
        raise PmixError("libpmix does not listen on 127.0.0.1.")

    def _tell(self, rank: int, news: pmi.News) -> int:
        self._host.tell(rank, news)
        return _DONE_ALREADY

    def _fence(
        self, processes: "ctypes.Array[_Process]", count: int, _: int, __: int, data: int, size: int, end: int, own: int
    ) -> int:
        def release(parts: list[bytes]) -> None:
            whole, token = b"".join(parts), next(self._tokens)
            self._lent[token] = whole
            _Release(end)(0, whole, len(whole), own, self._on_free, token)

        ranks = tuple(sorted({processes[position].rank for position in range(count)}))
        everyone = not ranks or ranks[-1] >= self._size or len(ranks) == self._size  # A wildcard is a huge number.
        self._host.fence(pmi.Fence(None if everyone else ranks, ctypes.string_at(data, size) if size else b""), release)
        return 0

    def _process(self, rank: int) -> object:
        return byref(_Process(self._name, rank))

    def _infos(self, values: Mapping[str, object]) -> tuple[object, c_size_t]:
        """A value is a string, a count, or PMIx's number for its type and a pointer."""
        infos = (_Info * len(values))()
        for info, (key, value) in zip(infos, values.items(), strict=True):
            match value:
                case str():
                    self._load_info(info, key.encode(), value.encode(), c_uint16(_STRING))
                case int():
                    self._load_info(info, key.encode(), byref(c_uint32(value)), c_uint16(_UINT32))
                case (int(kind), pointer):
                    self._load_info(info, key.encode(), pointer, c_uint16(kind))
        return infos, c_size_t(len(values))

    def _call(self, name: str, *arguments: object) -> None:
        if (status := getattr(self._library, f"PMIx_{name}")(*arguments)) not in (0, _DONE_ALREADY):
            raise PmixError(f"PMIx_{name} failed with the status {status}.")
