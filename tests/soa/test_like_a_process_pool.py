"""Each program runs once with ProcessPoolExecutor and once with ours, and must print the same."""

import sys
from pathlib import Path

import pytest

POOLS = {
    "theirs": """
import concurrent.futures, multiprocessing
def Pool(*arguments, **options):
    context = multiprocessing.get_context("spawn" if "max_tasks_per_child" in options else "fork")
    return concurrent.futures.ProcessPoolExecutor(*arguments, mp_context=context, **options)
""",
    "ours": "from packhorse import Executor as Pool",
}
CONFIG = """
import collections, os, types
OPTIONS = types.SimpleNamespace(passes=1)
WEIGHTS = [0] * 3
BACKLOG = collections.deque()
SCALE, MODE = 1, "plain"
LIMIT = int(os.environ.get("LIMIT", 5))
SETTINGS = {"depth": 1}
_level = 0
MARK = object()

def set_level(level):
    global _level
    _level = level

def state(mark):
    return SCALE, MODE, LIMIT, SETTINGS, _level, mark is MARK
"""

STATE = """
import dataclasses, enum, functools, random, sqlite3, threading, typing
from random import random as draw, randrange
from pool import Pool

model, loads, seen, NOTHING, lock = None, 0, [], object(), threading.Lock()
alias, database = seen, sqlite3.connect(":memory:")
Id = typing.NewType("Id", int)

class Colour(enum.Enum):
    RED = 1

class Refusal(Exception):
    pass

@dataclasses.dataclass(frozen=True)
class Point:
    x: Id
    made = []
    class Inner:
        pass
    def __hash__(self):
        return self.x % BUCKETS
    @functools.cached_property
    def scaled(self):
        return self.x * BUCKETS

PLUGINS = []

class Counted(type):
    def __init__(cls, *arguments):
        PLUGINS.append(cls.__name__)

class Plugin(metaclass=Counted):
    def __init_subclass__(cls):
        PLUGINS.append(cls)

class Blur(Plugin):
    radius = 2

def plugins():
    return [getattr(each, "radius", each) for each in PLUGINS]

BUCKETS = 7
CORNERS = {Point(1), Point(2)}

def start(name):
    global database, greeting
    database, greeting = sqlite3.connect(":memory:"), f"hello {name}"
    globals()["injected"] = 5

def started():
    return greeting, injected, database.execute("select 1").fetchall()

def load(number):
    global model, loads
    with lock:
        if model is None:
            model, loads = "ready", loads + 1
    seen.append(number)
    return loads

def through_alias():
    return len(alias), alias is seen

def draws(_):
    return draw(), randrange(2**60), random.random()

@functools.lru_cache(maxsize=None)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def misses():
    return fibonacci.cache_info().misses

@functools.singledispatch
def kind(_):
    return "other"
kind.register(Point, lambda _: "point")

def look(point, colour, default=NOTHING):
    Point.made.append(point)
    facts = isinstance(point, Point), colour is Colour.RED, default is NOTHING, point in CORNERS, kind(point)
    return facts, len(Point.made), Point(point.scaled), Point.Inner(), Colour.RED, look

def refuse():
    raise Refusal("no", 2)

with Pool(1, initializer=start, initargs=("you",)) as pool:
    print(pool.submit(started).result(), pool.submit(plugins).result())
    print(set(pool.map(load, range(20))), pool.submit(load, 20).result(), pool.submit(through_alias).result())
    print([len(set(each)) for each in zip(*pool.map(draws, range(50)))])
    print(pool.submit(fibonacci, 30).result(), pool.submit(misses).result())
    method = Point.__hash__
    for _ in range(2):
        facts, made, point, inner, colour, function = pool.submit(look, Point(1), Colour.RED).result()
        print(facts, made, point == Point(7), type(inner) is Point.Inner, colour is Colour.RED, function is look)
    error = pool.submit(refuse).exception()
    print(type(error) is Refusal, error.args, "in refuse" in str(error.__cause__))
    print(Point.__hash__ is method, Point.made, model, seen)
"""
SURROUNDINGS = """
import decimal, logging, os, resource, shutil, sys, warnings
from os import environ
import config
from config import BACKLOG, MARK, SETTINGS
from pool import Pool

config.SCALE, config.LIMIT, config.ADDED = 3, 6, "new"
SETTINGS["depth"] = 2
config.OPTIONS.passes, config.WEIGHTS[0] = 2, 7
BACKLOG.append("first")
config.set_level(4)
sys.path.insert(0, "extra")
sys.setrecursionlimit(5000)
decimal.getcontext().prec = 5
warnings.simplefilter("error", UserWarning)
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="log: %(message)s")
os.umask(0o027)
resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
os.environ["EARLY"] = "1"

def start():
    BACKLOG.append("second")

def look():
    import late
    logging.info("looking")
    sys.stdout.flush()
    environ["OWN"] = "3"
    return [
        config.state(MARK), config.ADDED, SETTINGS is config.SETTINGS, late.VALUE,
        config.OPTIONS, config.WEIGHTS, config.BACKLOG,
        sys.argv, sys.path[:2], __name__, globals().get("__file__"), os.getcwd(), sys.getrecursionlimit(),
        [os.environ.get(name) for name in ("MODE", "EARLY", "LATE", "OWN")], shutil.which("tool"),
        os.umask(0o027), resource.getrlimit(resource.RLIMIT_NOFILE)[0], decimal.Decimal(1) / 3,
    ]

with Pool(1, initializer=start) as pool:
    os.environ["LATE"] = "2"
    print(pool.submit(look).result())
    print(repr(pool.submit(warnings.warn, "careful").exception()))
"""
OUTPUT = """
import ctypes, os, subprocess, sys, time
from pool import Pool

def talk(number):
    print("out", number, flush=True)
    print("err", number, file=sys.stderr, flush=True)
    subprocess.run("echo child; echo child err > /dev/stderr", shell=True)
    os.write(1, b"\\xff no end of line ")

def flood_with_the_lock_held():
    ctypes.PyDLL(None).write(1, b"x" * 5_000_000, 5_000_000)
    for _ in range(10):  # So that one begins while the last is being passed on.
        ctypes.PyDLL(None).write(1, b"x" * 500_000, 500_000)
        time.sleep(0.0001)

with Pool(1) as pool:
    for number in range(3):
        pool.submit(talk, number).result()
        print("answered", flush=True)
    pool.submit(flood_with_the_lock_held)
"""
LIVES = """
import os, sys
from concurrent.futures.process import BrokenProcessPool
from pool import Pool

calls = 0

def count(_):
    global calls
    calls += 1
    return calls, os.getpid()

def inverse(number):
    return 1 / number

def outcome(action):
    try:
        return action()
    except BrokenProcessPool:
        return "broken"
    except BaseException as error:
        return type(error).__name__

if __name__ == "__main__":
    with Pool(1, max_tasks_per_child=2) as pool:
        counts, pids = zip(*[pool.submit(count, number).result() for number in range(5)])
        print(counts, len(set(pids)))
    print(outcome(lambda: pool.submit(abs, 1)))
    with Pool(1) as pool:
        results = pool.map(inverse, [1, 2, 4, 0], chunksize=2)
        print([outcome(lambda: next(results)) for _ in range(4)])
        print(outcome(lambda: pool.map(abs, [1], chunksize=0)), list(pool.map(pow, [2, 3], [2, 2, 2])))
        print(outcome(pool.submit(sys.exit, 3).result), outcome(pool.submit(os._exit, 1).result))
    for options in ({"initializer": 1}, {"max_tasks_per_child": 0}, {"max_tasks_per_child": "1"}):
        print(outcome(lambda: Pool(1, **options)))
    sys.stdout.flush()
    sys.stderr = open(os.devnull, "w")
    with Pool(1, initializer=inverse, initargs=[0]) as pool:
        print(outcome(pool.submit(abs, 1).result), outcome(lambda: pool.submit(abs, 1)))
"""

INTERPRETER = """
import os, time
from pathlib import Path
from pool import Pool

def look(_):
    Path(f"{client}-{os.getpid()}").touch()
    while len(list(Path().glob(f"{client}-*"))) < 2:
        time.sleep(0.01)
    return os.getpid(), hash("word"), (__debug__, os.environ.get("PYTHONHASHSEED"))

client = os.getpid()
with Pool(2) as pool:
    pids, hashes, rest = map(set, zip(*pool.map(look, range(2))))
print(len(pids), len(hashes), rest)
"""


@pytest.fixture
def compare(services):
    def run(*arguments, **options):
        printed = []
        for source in POOLS.values():
            Path("pool.py").write_text(source)
            done = services.run(sys.executable, "-B", *arguments, **options)
            printed.append((done.stdout, done.stderr))
        theirs, ours = printed
        assert ours == theirs
        return ours[0]

    return run


def test_globals_caches_and_classes_last_for_a_workers_life_in_a_main_that_has_no_file(compare):
    assert "{1} 1 (21, True)\n[50, 50, 50]\n832040 31\n" in compare("-c", STATE)


def test_calls_have_the_surroundings_of_a_script_that_has_no_guard(compare, services):
    Path("extra").mkdir()
    Path("extra/late.py").write_text("VALUE = 9")
    Path("extra/tool").touch(0o755)
    Path("config.py").write_text(CONFIG)
    Path("script.py").write_text(SURROUNDINGS)
    variables = {"MODE": "precise", "PATH": f"{Path('extra').resolve()}:{services.env['PATH']}"}
    assert "log: looking\n[(3, 'plain', 6, {'depth': 2}, 4, True)" in compare("script.py", "--fast", env=variables)


def test_what_calls_and_their_subprocesses_write_arrives_before_their_results(compare):
    assert compare("-c", OUTPUT).endswith("no end of line answered\n" + "x" * 10_000_000)


def test_workers_are_replaced_fail_and_die_alike(compare):
    Path("script.py").write_text(LIVES)
    assert compare("script.py").startswith("(1, 2, 1, 2, 1) 3\n")


def test_workers_are_optimized_like_the_client_and_agree_on_hashes(compare):
    assert compare("-O", "-c", INTERPRETER) == "2 1 {(False, None)}\n"
