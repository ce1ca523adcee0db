"""The disk cache survives other processes, damage, and folders that cannot be written."""

import dataclasses
import os
import runpy
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pantile as pt
from pantile.backends import codegen
from pantile.backends.codegen.artifacts import Binary, MachineCode, Parameter, Resources, Source
from pantile.ir.dtypes import bfloat16, int64
from pantile.ir.errors import Location
from pantile.ir.program import GridAxis, Launch, TensorMap
from pantile.ir.schedule import Schedule
from pantile.runtime import cache
from pantile.targets import TARGETS

ROOT = Path(pt.__file__).parent
KEY = "ab" * 32
ENTRY = MachineCode(
    "matmul",
    "sm_90a",
    Source("// text", "matmul_kernel", (Parameter("map", "a", bfloat16), Parameter("stride", "c", int64, 1)), 4096),
    Binary(bytes(range(256)) * 2000, Resources(168, 0, 0, 4096, ("(C7510) serialised",)), "log"),
    Launch(384, 4096, 2, True, 1, (TensorMap("a", (1, 0), (64, 128), 128, 1),), True),
    (GridAxis("m", 128, "groups", 2),),
    (("a slow path", Location("a.py", 3, 4, 9, Location("b.py", 1))), ("another", None)),
    ({"heading": ["matmul"]},),
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("PANTILE_CACHE_SIZE", raising=False)
    return tmp_path / "kernels"


def script(text):
    """Runs Python in a process of its own that has this module's names."""
    prefix = f"import os, runpy; globals().update(runpy.run_path({__file__!r}))\n"
    return subprocess.run([sys.executable, "-c", prefix + text], capture_output=True, text=True, check=False)


def test_an_entry_is_built_once_and_comes_back_whole():
    assert cache.load(KEY) is None
    assert cache.fetch(KEY, lambda: ENTRY) is ENTRY
    assert cache.fetch(KEY, pytest.fail) == ENTRY


def test_the_key_follows_all_that_is_compiled(monkeypatch):
    target, schedule = TARGETS["sm_90a"], Schedule(stages=4)
    keys = [cache.key("text", schedule, target), cache.key("other", schedule, target)]
    assert keys[0] == cache.key("text", Schedule(stages=4), dataclasses.replace(target))
    keys.append(cache.key("text", Schedule(stages=3), target))
    keys.append(cache.key("text", schedule, dataclasses.replace(target, shared_bytes=1 << 16)))
    monkeypatch.setattr(codegen, "toolchain", lambda target: "another")
    keys.append(cache.key("text", schedule, target))
    monkeypatch.setattr(cache, "_source_hash", lambda *parts: "edited")
    keys.append(cache.key("text", schedule, target))
    assert len(set(keys)) == len(keys)


def test_cards_of_one_kind_share_their_code():
    """The key leaves the count of multiprocessors out, so nothing after the choice of schedule may read it unseen."""
    target = TARGETS["sm_90a"]
    smaller = dataclasses.replace(target, multiprocessors=114)
    assert cache.key("text", Schedule(), target) == cache.key("text", Schedule(), smaller)
    readers = [name for name in hashed("cuda", "hip") if ".multiprocessors" in (ROOT / name).read_text()]
    assert [name for name in readers if not name.startswith("compiler/scheduler/")] == ["targets/target.py"]
    assert (ROOT / "targets/target.py").read_text().count(".multiprocessors") == 1  # for the largest cluster:
    portable, largest = Schedule(cluster={"n": 8}), Schedule(cluster={"n": 16})
    assert cache.key("text", portable, target) == cache.key("text", portable, smaller)
    assert cache.key("text", largest, target) != cache.key("text", largest, smaller)


def hashed(*vendors):
    parts = (*cache._COMPILER, *cache._EMITTER, *(f"backends/{vendor}" for vendor in vendors))
    return [name for part in parts for name in cache._sources(part)]


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_all_that_the_compiler_imports_is_hashed(vendor):
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("pantile", exclude_type_checking_imports=True, cache_dir=None)
    roots = {f"pantile.backends.{vendor}{module}" for module in ("", ".dialect", ".toolchain")}
    used = roots.union(*map(graph.find_upstream_modules, roots))
    names = {f"pantile/{name}".removesuffix(".py").removesuffix("/__init__") for name in hashed(vendor)}
    assert "pantile.compiler.driver" in used and used - {name.replace("/", ".") for name in names} == set()


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the package for the cache to hash, each time that it is asked."""
    shutil.copytree(ROOT, tmp_path / "pantile", ignore=shutil.ignore_patterns("__pycache__", "ops", "tools"))
    monkeypatch.setattr(cache, "_ROOT", str(tmp_path / "pantile"))
    monkeypatch.setattr(cache, "_source_hash", cache._source_hash.__wrapped__)
    return tmp_path / "pantile"


def test_editing_the_compiler_changes_the_key(sources):
    keys = {cache.key("text", Schedule(), TARGETS["sm_90a"])}
    for name in ("compiler/lower/allocation.py", "backends/codegen/emitter.py", "backends/cuda/dialect.py"):
        (sources / name).write_text("edited")
        keys.add(cache.key("text", Schedule(), TARGETS["sm_90a"]))
    assert len(keys) == 4


@pytest.mark.parametrize("name", ["compiler", "backends/cuda", "backends/gpu.py"])
def test_a_missing_part_of_the_compiler_is_an_error(sources, name):
    (sources / name).rename(sources / "elsewhere")
    with pytest.raises(FileNotFoundError, match=name):
        cache.key("text", Schedule(), TARGETS["sm_90a"])
    if not name.endswith(".py"):
        (sources / name / "__pycache__").mkdir(parents=True)  # as git leaves a folder that has moved
        with pytest.raises(FileNotFoundError, match=f"{name} has no source"):
            cache.key("text", Schedule(), TARGETS["sm_90a"])


def test_a_hit_loads_neither_the_emitter_nor_nvrtc():
    done = script(
        "cache.key('text', Schedule(), TARGETS['sm_90a'])\n"
        "print('pantile.backends.codegen.emitter' in sys.modules, 'libnvrtc' in open('/proc/self/maps').read())"
    )
    assert done.stdout.split() == ["False", "False"], done.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data[:-1] + b"?",
        lambda data: data[:8] + b"\x7f" + data[9:],
        lambda data: data[:44] + bytes([data[44] ^ 1]) + data[45:],
    ],
    ids=["empty", "half a header", "cut short", "a changed byte", "another format", "a wrong length"],
)
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.store(KEY, ENTRY)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [listing.name for listing in cache.entries()] == [None]
    assert cache.fetch(KEY, lambda: ENTRY) is ENTRY
    assert cache.load(KEY) == ENTRY


def test_an_entry_under_another_name_is_refused(folder):
    cache.store(KEY, ENTRY)
    (folder / f"{KEY}.pantile").rename(folder / f"{'cd' * 32}.pantile")
    assert cache.load("cd" * 32) is None


def test_eight_processes_start_cold_together(folder):
    done = script(
        "gate, opener = os.pipe()\n"
        "for _ in range(8):\n"
        "    if not os.fork():\n"
        "        os.close(opener), os.read(gate, 1)\n"
        "        fine = cache.fetch(KEY, lambda: ENTRY) == ENTRY\n"
        "        for _ in range(5):\n"
        "            cache.store(KEY, ENTRY)\n"
        "            fine &= cache.load(KEY) == ENTRY\n"
        "        os._exit(0 if fine else 1)\n"
        "os.close(opener)\n"
        "print([os.wait()[1] for _ in range(8)])"
    )
    assert done.stdout.strip() == str([0] * 8) and "cannot write" not in done.stderr, done.stderr
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.pantile"]


def test_a_killed_builder_holds_nobody_up(folder):
    done = script("os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\ncache.store(KEY, ENTRY)")
    assert done.returncode == -signal.SIGKILL
    assert cache.load(KEY) is None and cache.entries() == [] and cache.size() > 0
    assert cache.fetch(KEY, lambda: ENTRY) == cache.load(KEY)
    assert cache.clear() == 1 and not list(folder.iterdir())


def test_a_full_folder_leaves_nothing_behind(folder):
    done = script(
        "import resource\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "print(cache.fetch(KEY, lambda: ENTRY) is ENTRY)"
    )
    assert done.stdout.strip() == "True" and "cannot write to the kernel cache" in done.stderr
    assert not list(folder.iterdir())


def test_a_read_only_folder_is_still_read(folder):
    cache.store(KEY, ENTRY)
    (folder / f"{KEY}.pantile").chmod(0o444)
    folder.chmod(0o555)
    done = script(
        "os.chdir(cache.directory()); os.environ['PANTILE_CACHE_DIR'] = '.'\n"
        "if os.geteuid() == 0: os.seteuid(65534)  # root could write anyway\n"
        "print(cache.load(KEY) == ENTRY, cache.fetch('cd' * 32, lambda: ENTRY) is ENTRY)"
    )
    folder.chmod(0o755)
    assert done.stdout.split() == ["True", "True"] and "Permission denied" in done.stderr, done.stderr
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="PANTILE_CACHE_DIR"):
        assert cache.fetch(KEY, lambda: ENTRY) is ENTRY
    assert (cache.entries(), cache.size(), cache.clear()) == ([], 0, 0)


def test_clearing_spares_other_files(folder):
    cache.store(KEY, ENTRY)
    (listing,) = cache.entries()
    assert (listing.key, listing.name, listing.target, listing.bytes) == (KEY, "matmul", "sm_90a", cache.size())
    others = {folder / "notes.pantile", folder / KEY}
    for path in others:
        path.write_text("mine")
    assert cache.clear() == 1 and set(folder.iterdir()) == others


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("PANTILE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "xdg/pantile"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == tmp_path / ".cache/pantile"


def test_notes_name_the_line_where_the_kernel_is_now(tmp_path):
    source = """import pantile as pt
@pt.kernel("m n, n m -> m n", schedule=pt.Schedule(tile={"m": 64, "n": 64}))
def crossed(a, b, c):
    m, n = pt.tile("m n")
    c[m, n] = a[m, n] + b[n, m].T
"""
    spec = pt.TensorSpec((256, 256), pt.float16)
    for name, blank in (("first.py", 0), ("moved.py", 10)):
        (tmp_path / name).write_text("\n" * blank + source)
        (note,) = runpy.run_path(str(tmp_path / name))["crossed"].compile(spec, spec, target="sm_90a").slow_paths
        assert f"{name}:{5 + blank}:" in note


def numbered(number):
    return f"{number:064x}"


def test_the_least_recently_used_entries_go_past_the_limit(folder, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_SIZE", "2.4 MiB")  # four entries and most of a fifth
    for number in range(4):
        cache.store(numbered(number), ENTRY)
        os.utime(folder / f"{numbered(number)}.pantile", (number, number))
    others = [folder / "notes.txt", folder / f"{KEY}.pantile.{'0' * 16}", folder / f"{KEY}.pantile.{'1' * 16}"]
    for path in others:
        path.touch()
    os.utime(others[2], (0, 0))
    assert cache.load(numbered(0)) == ENTRY
    assert len(cache.entries()) == 4  # which is no use of them
    cache.store(numbered(4), ENTRY)
    assert {each.key for each in cache.entries()} == {numbered(number) for number in (0, 2, 3, 4)}
    assert [path.exists() for path in others] == [True, True, False]


def test_processes_that_write_at_once_keep_to_the_limit(monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_SIZE", "2M")
    text = "for i in range({0}, {0} + 20): assert cache.fetch(numbered(i), lambda: ENTRY) == ENTRY"
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(script, [text.format(0), text.format(10)]))
    assert [(each.returncode, each.stderr) for each in done] == [(0, "")] * 2
    assert 0 < cache.size() <= cache.limit() == 2 << 20


def test_the_folder_is_not_measured_for_every_entry(monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    cache.store(numbered(0), ENTRY)
    first = len(scans)
    for number in range(1, 10):
        cache.store(numbered(number), ENTRY)
    assert len(scans) == first > 0


def test_the_limit_is_checked(folder, monkeypatch):
    assert cache.limit() == 1 << 30
    monkeypatch.setenv("PANTILE_CACHE_SIZE", "0")
    assert cache.fetch(KEY, lambda: ENTRY) is ENTRY
    assert not folder.exists()
    monkeypatch.setenv("PANTILE_CACHE_SIZE", "-1G")
    with pytest.raises(ValueError, match="PANTILE_CACHE_SIZE must be a size"):
        cache.store(KEY, ENTRY)
