"""What CUDA's and HIP's drivers have in common, which is nearly all but the names of their calls.

No function has `argtypes`, which would double the cost of a call. Plain Python integers therefore pass as C `int`,
and everything wider must be wrapped.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, Generic, NamedTuple, TypeVar

from pantile.backends.codegen.artifacts import MachineCode, Table
from pantile.backends.device import Device, DeviceError, count_programs
from pantile.backends.parameters import Parameters, members_of
from pantile.backends.protocol import Function, Launcher, Member, Scalars, Sizes, Tensors
from pantile.ir import symbolic

_DETECTING = threading.Lock()


class Api(NamedTuple):
    """A vendor's names for the calls that take the same arguments in both drivers, and then its constants."""

    count_devices: str
    load_module: str
    find_function: str
    count_resident: str
    allocate: str
    pin: str
    map_pinned: str
    zero: str
    copy: str
    read: str
    wait: str
    is_capturing: str
    exchange_capture_mode: str
    relaxed_mode: int
    not_capturing: int
    pin_flags: int


class SharedLibrary(ABC):
    """A driver, initialised. `quick` is the same library, called without releasing the interpreter's lock."""

    api: Api

    def __init__(self, path: str, problem: str) -> None:
        try:
            self.library, self.quick = ctypes.CDLL(path), ctypes.PyDLL(path)
        except OSError as error:
            raise DeviceError(f"{problem}: {error}") from error

    def call(self, name: str, *arguments: Any, doing: str = "") -> None:
        if status := getattr(self.library, name)(*arguments):
            raise self.error(status, f"{doing} ({name})" if doing else name)

    @abstractmethod
    def error(self, status: int, doing: str) -> DeviceError: ...

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """Keeps calls that may allocate from invalidating a graph that is being captured."""
        mode = c_int(self.api.relaxed_mode)
        self.call(self.api.exchange_capture_mode, byref(mode))
        try:
            yield
        finally:
            getattr(self.library, self.api.exchange_capture_mode)(byref(mode))


Library = TypeVar("Library", bound=SharedLibrary)


def detect(load: Callable[[], Library], kind: Callable[[Library, int], Device]) -> Sequence[Device]:
    """A driver's visible devices, numbered as PyTorch and JAX number them."""
    with _DETECTING:
        return _detect(load(), kind)


@functools.cache
def _detect(driver: SharedLibrary, kind: Callable[[Any, int], Device]) -> Sequence[Device]:
    count = c_int()
    driver.call(driver.api.count_devices, byref(count))
    return tuple(kind(driver, index) for index in range(count.value))


class DriverDevice(Device, Generic[Library]):
    def __init__(self, driver: Library, index: int, function: type[DriverFunction]) -> None:
        self.driver, self.index, self._function = driver, index, function
        self._functions: dict[object, Function] = {}
        self._loading = threading.Lock()

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's current device, and then restores what the thread had."""

    def load(self, code: MachineCode) -> Function:
        # Nothing is ever unloaded: a captured graph may run a kernel long after its last Python reference has gone.
        identity = code.binary.image, code.source, code.launch, code.grid
        with self._loading:
            if identity not in self._functions:
                with self.driver.beside_capture(), self.current():
                    self._functions[identity] = self._function(self, code)
        if not code.messages:
            return self._functions[identity]
        from pantile.backends.printing import Printing

        return Printing(self, self._functions[identity], code)

    def _call(self, name: str, *arguments: Any) -> None:
        with self.current():
            self.driver.call(name, *arguments)

    def zero(self, stream: int, address: int, count: int) -> None:
        if count:
            self._call(self.driver.api.zero, c_void_p(address), 0, c_size_t(count), c_void_p(stream))

    def copy(self, stream: int, to: int, source: int, count: int) -> None:
        self._call(self.driver.api.copy, c_void_p(to), c_void_p(source), c_size_t(count), c_void_p(stream))

    def allocate(self, count: int) -> int:
        """The address of `count` bytes that are never freed."""
        address = c_void_p()
        with self.driver.beside_capture():
            self._call(self.driver.api.allocate, byref(address), c_size_t(count))
        return address.value or 0

    def allocate_mapped(self, count: int) -> tuple[int, int]:
        api, here, there = self.driver.api, c_void_p(), c_void_p()
        with self.driver.beside_capture():
            self._call(api.pin, byref(here), c_size_t(count), api.pin_flags)
            self._call(api.map_pinned, byref(there), here, 0)
        return here.value or 0, there.value or 0

    def read(self, stream: int, address: int, count: int) -> bytes:
        """Waits for the stream, and gives the bytes."""
        data = ctypes.create_string_buffer(count)
        self._call(self.driver.api.read, data, c_void_p(address), c_size_t(count), c_void_p(stream))
        self._call(self.driver.api.wait, c_void_p(stream))
        return data.raw

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self._call(self.driver.api.is_capturing, c_void_p(stream), byref(status))
        return status.value != self.driver.api.not_capturing


class DriverFunction(Function):
    """Made with its device current. `resident` is the number of blocks that run at once, if it is persistent."""

    def __init__(self, device: DriverDevice[Any], code: MachineCode) -> None:
        self.device, self.code, self.handle = device, code, c_void_p()
        self.capacity = code.source.table.capacity if code.source.table else 1
        self._layouts: dict[object, Parameters] = {}
        api, module = device.driver.api, c_void_p()
        self._call(api.load_module, byref(module), code.binary.image)
        self._call(api.find_function, byref(self.handle), module, code.source.entry.encode())
        shared_bytes = self._reserve_shared()
        self.resident = self._count_resident(shared_bytes) if code.launch.persistent else None
        if self.resident == 0:
            raise DeviceError(f"{code.name} does not fit on {device}: it needs {code.binary.resources}")

    def _call(self, name: str, *arguments: Any) -> None:
        doing = f"loading {self.code.name} for {self.code.target} on {self.device}"
        self.device.driver.call(name, *arguments, doing=doing)

    def _reserve_shared(self) -> int:
        """The bytes of dynamic shared memory that each launch asks for."""
        return 0

    def _count_resident(self, shared_bytes: int) -> int:
        count, needs = c_int(), (int(self.code.launch.threads), c_size_t(shared_bytes))
        self._call(self.device.driver.api.count_resident, byref(count), self.handle, *needs)
        return count.value * self.device.multiprocessors

    def prepare(self, tensors: Tensors, sizes: Sizes, scalars: Scalars, varying: Sequence[str] = ()) -> Launcher:
        programs = count_programs(self.code, sizes)
        if programs == 0:
            return lambda stream, *values: None
        if (table := self.code.source.table) is not None:
            return self._in_table_order(table, (tensors, sizes, scalars), varying)
        laid = self._layout(tensors, varying)
        blocks = symbolic.apply(min, programs, self.resident) if self.resident else programs
        return symbolic.later(
            self._launcher, blocks, laid, laid.fixed(tensors, sizes, scalars), self._maps(laid, tensors)
        )

    def prepare_members(self, members: Sequence[Member], varying: Sequence[str] = ()) -> Launcher:
        table = self.code.source.table
        if table is None or len(members) == 1:
            (only,) = members
            return self.prepare(*only, varying)
        return self._table_launcher(table, members, varying)

    def _layout(self, tensors: Tensors, varying: Sequence[str], members: int = 0) -> Parameters:
        if (key := (tuple(tensors), tuple(varying), members)) not in self._layouts:
            self._layouts[key] = Parameters(self.code.source.parameters, *key)
        return self._layouts[key]

    def _table_launcher(self, table: Table, members: Sequence[Member], varying: Sequence[str]) -> Launcher:
        """Each program has a block of its own, even under a persistent schedule."""
        symbolic.refuse("a kernel on lists")
        blocks = [count_programs(self.code, sizes) for _, sizes, _ in members]
        shared, sizes, scalars = members[0]
        tensors = {f"{name}[{at}]": own[name] for at, (own, _, _) in enumerate(members) for name in table.tensors}
        tensors |= {name: tensor for name, tensor in shared.items() if name not in table.tensors}
        fixed = members_of(table, members, blocks)
        laid = self._layout(tensors, varying, len(fixed))
        return self._launcher(sum(blocks), laid, laid.fixed(tensors, sizes, scalars, fixed), self._maps(laid, tensors))

    def _in_table_order(self, table: Table, member: Member, varying: Sequence[str]) -> Launcher:
        """For a lone member, whose launcher takes its tensors in their own order."""
        launch, names = self._table_launcher(table, [member], varying), list(member[0])
        order = [names.index(name) for name in dict.fromkeys([*table.tensors, *names])]
        return lambda stream, *values: launch(stream, *[values[at] for at in order], *values[len(order) :])

    def _maps(self, laid: Parameters, tensors: Tensors) -> Sequence[Any]:
        """What `_launcher` must know of each tensor map."""
        return ()

    @abstractmethod
    def _launcher(self, blocks: int, laid: Parameters, fixed: Sequence[object], described: Sequence[Any]) -> Launcher:
        """The warm path, which only patches the parameters that change. It is made again for each new size."""

    def _failure(self, status: int, blocks: int) -> DeviceError:
        doing = f"launching {self.code.name} ({blocks} blocks of {self.code.launch.threads} threads)"
        error: DeviceError = self.device.driver.error(status, doing)
        return error
