"""Machine code for `x @ weights.T`, with float32 rows and weights of 4, 8 or 16 bits.

LLVM builds it at start-up for the CPU at hand, so nobody needs a compiler. Weights lie in panels of
`LANES` outputs, and each thread takes a run of panels. Weights are decoded as they are multiplied;
for many rows, a quantised panel is decoded once, into a buffer that stays in the cache.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import binding, ir

LANES = 16
STEP = 8  # Inputs per iteration of the inner loop. Layer widths and group sizes must be multiples of it.
_TILE = 6  # Rows at a time: their sums and one input's weights fill AVX2's registers.
_BLOCK = 32 * _TILE  # Rows that go through all panels together, so that they stay in the cache.
_INTERLEAVED = 2  # Panels that are multiplied together when `x` has one row.
_LINE_BYTES = 64
_PREFETCH_OPTIONS = (0, 3, 1)  # To llvm.prefetch: a read, with the highest locality, of data.
_ADDRESSES = ("x", "y", "values", "scales", "zeros")
_SIZES = ("rows", "inputs", "outputs", "group")

_INT, _INT32, _POINTER = ir.IntType(64), ir.IntType(32), ir.PointerType()
_FLOATS, _HALVES, _WORDS, _OCTETS = (
    ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.HalfType(), _INT32, ir.IntType(8))
)
Value = Any
Weights = Iterator[tuple[Value, list[Callable[[], Value]]]]


class KernelArguments(ctypes.Structure):
    """One product, `y = x @ weights.T`, with the weights laid out as in `PackedMatrix`."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _ADDRESSES + _SIZES)


class Kernel(NamedTuple):
    address: int  # Every OpenMP thread calls the function here with the same `KernelArguments`.
    owner: object  # The JIT compiler, which frees the machine code when it is collected.


@cache
def kernel(bits: int) -> Kernel:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
    )
    module = binding.parse_assembly(str(_KernelBuilder(bits).module))
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # Moves the sums and counters into registers.
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    compiler = binding.create_mcjit_compiler(module, machine)
    return Kernel(compiler.get_function_address("multiply"), compiler)


class _KernelBuilder(ir.IRBuilder):
    """Emits the kernel's IR. A Python loop here is unrolled; one made with `loop` runs in the kernel."""

    def __init__(self, bits: int) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_POINTER]), "multiply")
        super().__init__(function.append_basic_block())
        self.bits = bits
        self.arguments = {
            name: self.load(self.at(function.args[0], _INT, _INT(index)), typ=_POINTER if name in _ADDRESSES else _INT)
            for index, name in enumerate(_ADDRESSES + _SIZES)
        }
        self.buffer = self.alloca(_FLOATS, self.arguments["inputs"]) if bits < 16 else None
        thread = self.zext(self.invoke("omp_get_thread_num", _INT32), _INT)
        threads = self.zext(self.invoke("omp_get_num_threads", _INT32), _INT)
        panels = self.udiv(self.arguments["outputs"], _INT(LANES))
        first, last = self.share(panels, thread, threads)
        if bits == 4:
            single = self.icmp_signed("==", self.arguments["rows"], _INT(1))
            left_over = self.select(single, self.sub(last, self.urem(self.sub(last, first), _INT(_INTERLEAVED))), first)
            with self.loop(first, left_over, _INTERLEAVED) as panel:
                self.single_row([self.add(panel, _INT(index)) for index in range(_INTERLEAVED)])
            first = left_over
        with self.loop(_INT(0), self.arguments["rows"], _BLOCK) as start, self.loop(first, last) as panel:
            self.panel(panel, start, self.minimum(self.arguments["rows"], self.add(start, _INT(_BLOCK))))
        self.ret_void()

    def single_row(self, panels: list[Value]) -> None:
        """Interleave panels, as within one each addition waits for the last. The sums equal `tile`'s bit for bit."""
        group, sums = self.arguments["group"], [self.variable(_FLOATS(None)) for _ in panels]
        with self.loop(_INT(0), self.arguments["inputs"], group) as start:
            decoders = [self.decoder(panel, start) for panel in panels]
            with self.loop(start, self.add(start, group), STEP) as position:
                xs = self.at(self.arguments["x"], ir.FloatType(), position)
                for panel, decode, total in zip(panels, decoders, sums, strict=True):
                    self.prefetch(self.values(self.add(panel, _INT(len(panels))), position))
                    values = self.values(panel, position)
                    for index in range(STEP):
                        x = self.splat(self.read(xs, ir.FloatType(), _INT(index)))
                        self.store(self.multiply_add(x, decode(values, index), self.load(total)), total)
        for panel, total in zip(panels, sums, strict=True):
            self.store(self.load(total), self.at(self.arguments["y"], _FLOATS, panel), align=4)

    def panel(self, panel: Value, start: Value, end: Value) -> None:
        if self.buffer is None:
            self.tiles(panel, start, end, self.decoded)
            return
        with self.if_else(self.icmp_signed("<=", self.sub(end, start), _INT(_TILE))) as (few, many):
            with few:
                self.tiles(panel, start, end, self.decoded)
            with many:
                for position, weights in self.decoded(panel):
                    for index, weight in enumerate(weights):
                        self.store(weight(), self.at(self.buffer, _FLOATS, self.add(position, _INT(index))))
                self.tiles(panel, start, end, self.buffered)

    def tiles(self, panel: Value, start: Value, end: Value, source: Callable[[Value], Weights]) -> None:
        """Split the rows into tiles of near-equal size, as a small last tile would leave the multipliers idle."""
        rows = self.sub(end, start)
        count = self.udiv(self.add(rows, _INT(_TILE - 1)), _INT(_TILE))
        with self.loop(_INT(0), count) as number:
            first, last = self.share(rows, number, count)
            for size in range(1, _TILE + 1):
                with self.if_then(self.icmp_signed("==", self.sub(last, first), _INT(size))):
                    weights = self.prefetching(source(panel), panel, number, count)
                    self.tile(panel, [self.add(self.add(start, first), _INT(row)) for row in range(size)], weights)

    def tile(self, panel: Value, rows: list[Value], source: Weights) -> None:
        xs = [self.at(self.arguments["x"], ir.FloatType(), self.mul(row, self.arguments["inputs"])) for row in rows]
        sums = [self.variable(_FLOATS(None)) for _ in rows]
        for position, weights in source:
            starts = [self.at(x, ir.FloatType(), position) for x in xs]
            for index, make in enumerate(weights):
                weight = make()
                for start, total in zip(starts, sums, strict=True):
                    x = self.splat(self.read(start, ir.FloatType(), _INT(index)))
                    self.store(self.multiply_add(x, weight, self.load(total)), total)
        for row, total in zip(rows, sums, strict=True):
            cell = self.add(self.mul(row, self.arguments["outputs"]), self.mul(panel, _INT(LANES)))
            self.store(self.load(total), self.at(self.arguments["y"], ir.FloatType(), cell), align=4)

    def decoded(self, panel: Value) -> Weights:
        """Yields once, inside the emitted loop: the position, and functions that emit the next `STEP` weights."""
        inputs, group = self.arguments["inputs"], self.arguments["group"]
        with self.loop(_INT(0), inputs, group) as start:
            decode = self.decoder(panel, start)
            with self.loop(start, self.add(start, group), STEP) as position:
                values = self.values(panel, position)
                yield position, [partial(decode, values, index) for index in range(STEP)]

    def decoder(self, panel: Value, start: Value) -> Callable[[Value, int], Value]:
        """A function that emits one weight of the group at `start`, given the address of its values and an index."""
        if self.bits == 16:
            return lambda values, index: self.fpext(self.read(values, _HALVES, _INT(index)), _FLOATS)
        group = self.udiv(self.add(self.mul(panel, self.arguments["inputs"]), start), self.arguments["group"])
        scale = self.read(self.arguments["scales"], _FLOATS, group)
        offset = self.fneg(self.fmul(scale, self.uitofp(self.read(self.arguments["zeros"], _OCTETS, group), _FLOATS)))
        # A value is masked but not shifted within its 16 bits. Dividing the scale instead saves an instruction.
        scales = {shift: self.fmul(scale, _FLOATS(2.0**-shift)) for shift in range(0, 16, self.bits)}

        def decode(values: Value, index: int) -> Value:
            word, bit = divmod(index * self.bits, 32)
            half, shift = self.lshr(self.read(values, _WORDS, _INT(word)), _WORDS(bit & 16)), bit % 16
            number = self.sitofp(self.and_(half, _WORDS((2**self.bits - 1) << shift)), _FLOATS)
            return self.multiply_add(number, scales[shift], offset)

        return decode

    def buffered(self, panel: Value) -> Weights:
        """As `decoded`, from the buffer."""
        with self.loop(_INT(0), self.arguments["inputs"], STEP) as position:
            start = self.at(self.buffer, _FLOATS, position)
            yield position, [partial(self.read, start, _FLOATS, _INT(index)) for index in range(STEP)]

    def values(self, panel: Value, position: Value) -> Value:
        one_input = ir.ArrayType(ir.IntType(8), LANES * self.bits // 8)
        return self.at(
            self.arguments["values"], one_input, self.add(self.mul(panel, self.arguments["inputs"]), position)
        )

    def prefetching(self, source: Weights, panel: Value, tile: Value, tiles: Value) -> Weights:
        """Have each tile prefetch its share of the next panel, so that loading overlaps all of the arithmetic."""
        pace = self.udiv(self.add(_INT(LANES * self.bits // 8 - 1), tiles), tiles)  # Bytes for each input.
        first, _ = self.share(self.arguments["inputs"], tile, tiles)
        start = self.values(self.add(panel, _INT(1)), first)
        for position, weights in source:
            for index in range(0, STEP, 8 * _LINE_BYTES // (LANES * self.bits)):
                self.prefetch(self.at(start, ir.IntType(8), self.mul(self.add(position, _INT(index)), pace)))
            yield position, weights

    def prefetch(self, address: Value) -> None:
        self.invoke("llvm.prefetch.p0", ir.VoidType(), address, *map(_INT32, _PREFETCH_OPTIONS))

    def share(self, total: Value, number: Value, count: Value) -> list[Value]:
        """Where one of `count` even parts of `total` begins and ends."""
        return [self.udiv(self.mul(total, part), count) for part in (number, self.add(number, _INT(1)))]

    @contextmanager
    def loop(self, start: Value, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, stop), body, after)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, _INT(step) if isinstance(step, int) else step), counter)
        self.branch(test)
        self.position_at_end(after)

    def variable(self, initial: Value) -> Value:
        with self.goto_entry_block():
            slot = self.alloca(initial.type)
        self.store(initial, slot)
        return slot

    def at(self, base: Value, kind: Any, index: Value) -> Value:
        address = self.gep(base, [index], source_etype=kind)
        address.type = _POINTER
        return address

    def read(self, base: Value, kind: Any, index: Value) -> Value:
        return self.load(self.at(base, kind, index), typ=kind, align=1)

    def invoke(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.invoke(f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.invoke("llvm.smin.i64", _INT, a, b)

    def splat(self, scalar: Value) -> Value:
        return self.shuffle_vector(self.insert_element(_FLOATS(None), scalar, _INT32(0)), _FLOATS(None), _WORDS(None))
