"""How the CTAs of a cluster hand one another a few floats, such as the parts of a maximum.

A sender writes into a slot in the receiver's shared memory, and an mbarrier there counts the bytes.
The cluster's own barrier would do too, but needs a fence of the whole GPU. Without a cluster, the
same calls become plain writes and a `sync_threads`.

The sends are raw PTX, since the DSL's `store_async_dsmem` can neither take floats nor reduce.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Constexpr, Float32, Int32, Int64, Uint32

from hopper_gemm.device import ptx

_COUNTED = "shared::cluster.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class Exchange:
    """Slots of fp32 in each CTA, and their barrier.

    For one use: `start`, `wait_for_start`, `send`, `wait`. For many: `init`, and once the barrier
    is published, `expect`, `send` and `wait` for each phase.
    """

    is_clustered: Constexpr[bool]
    # A slot keeps the largest value sent to it. It starts at zero, and no value is negative.
    keeps_max: Constexpr[bool]
    first_slot: Int32  # its address in shared memory
    barrier: cute.Pointer

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, slots: int, is_clustered: bool, keeps_max: bool = False
    ) -> "Exchange":
        """A new exchange. With `keeps_max`, the caller zeroes the slots before `start`."""
        memory = smem.allocate_tensor(Float32, cute.make_layout(slots), 16)
        first_slot = Int32(memory.iterator.toint())
        return Exchange(is_clustered, keeps_max, first_slot, smem.allocate_array(Int64, 1))

    def init(self) -> None:
        """One thread: sets the barrier up."""
        cute.arch.mbarrier_init(self.barrier, 1)

    def expect(self, values: Uint32) -> None:
        """One thread: says how many values this CTA will receive, from all senders together."""
        cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, 4 * values)

    @cute.jit
    def start(self, values: Uint32) -> None:
        """All threads: `init` and `expect`, and tells the cluster that this CTA can receive."""
        if cutlass.const_expr(self.is_clustered):
            if cute.arch.thread_idx()[0] == 0:
                self.init()
                self.expect(values)
            cute.arch.mbarrier_init_fence()
            if cutlass.const_expr(self.keeps_max):  # the zeros must be there first
                ptx.emit("fence.release.sync_restrict::shared::cta.cluster;")
            cute.arch.cluster_arrive_relaxed()

    def wait_for_start(self) -> None:
        """All threads: waits until every CTA can receive."""
        if self.is_clustered:
            cute.arch.cluster_wait()
        elif self.keeps_max:
            cute.arch.sync_threads()

    def address(self, slot: Int32) -> Int32:
        """A slot's address, which is the same in every CTA."""
        return self.first_slot + slot * 4

    def send(self, address: Int32, values: Sequence[Float32], rank: Uint32) -> None:
        """Sends a value, or an aligned vector, to a slot's address in the CTA of this rank."""
        kind = "f32" if len(values) == 1 else f"v{len(values)}.f32"
        if self.keeps_max:  # floats that are not negative compare as their bits do
            kind, values = "max.u32", [value.bitcast(Uint32) for value in values]
        if not self.is_clustered:
            instruction = "red.shared" if self.keeps_max else "st.shared"
            ptx.emit(f"{instruction}.{kind} [$0], {_operands(1, len(values))};", address, *values)
            return
        instruction = "red.async.relaxed.cluster" if self.keeps_max else "st.async"
        code = f"""{{
            .reg .b32 slot, barrier;
            mapa.shared::cluster.u32 slot, $0, $2;
            mapa.shared::cluster.u32 barrier, $1, $2;
            {instruction}.{_COUNTED}.{kind} [slot], {_operands(3, len(values))}, [barrier];
        }}"""
        ptx.emit(code, address, Int32(self.barrier.toint()), rank, *values)

    def wait(self, phase: Uint32 = 0) -> None:
        """Waits until all expected values are in the slots. Without a cluster, all threads must."""
        if self.is_clustered:
            cute.arch.mbarrier_wait(self.barrier, phase)
        else:
            cute.arch.sync_threads()

    def received(self, shape: int | tuple[int, ...], alignment: int = 4) -> cute.Tensor:
        """The slots, as a tensor whose first axis is contiguous. `allocate` aligns them to 16."""
        pointer = cute.make_ptr(
            Float32, self.first_slot, AddressSpace.smem, assumed_align=alignment
        )
        return cute.make_tensor(pointer, cute.make_layout(shape))


def _operands(first: int, count: int) -> str:
    return f"${first}" if count == 1 else ptx.vector(first, count)
