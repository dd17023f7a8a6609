"""The cost model's constants. `python -m perf.planner fit` finds them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are in microseconds, and bandwidths in bytes a microsecond."""

    # A K step, in the consumers
    clock: float = 1600.0
    smem_bandwidth: float = 301e3
    lone_step: float = 0.0206  # more, where one warpgroup has one slab and nobody fills its gaps
    three_consumers: float = 1.03  # their time, over that of two
    elastic_promotion: float = 0.043  # more, for FP8
    promoting_terms: float = 1.26  # the time of split fp32, over that of its bare products
    splitting_a: float = 0.00641  # in the kernel, for each item of K
    splitting_b: float = 3.36e-05  # and for each item of B that a warpgroup splits
    sharing: float = 1.61  # their time, where two CTAs share an SM
    # A K step, in the producer
    load_latency: float = 0.793
    request: float = 0.000747  # TMA's, for up to a cache line
    filled_line: float = 0.00105  # more, for one that lies past the matrix
    thin_line: float = 0.00173  # more, for one that the matrix ends in
    tiny_k: float = 0.00822  # more, for a row of only 16 bytes
    # Memory
    gpc_bandwidth: float = 1.05e6
    coalescing: float = 0.646  # the part of a GPC's repeated plain loads that L2 serves as one
    multicast_load: float = 0.842  # its time, over that of a plain one
    packing: float = 0.579  # the clusters that the fullest GPC has beyond the mean
    dram_efficiency: float = 0.856
    imbalance: float = 0.0987  # DRAM's extra time, for the share of the SMs that are idle
    l2_usable: float = 0.55
    # A tile's store
    tile: float = 0.153  # from its last WGMMA to its epilogue
    turn: float = 0.358  # from one ping-pong consumer to the other
    deferred_store: float = 0.651  # its pause, over that of a plain one
    tma_subtile: float = 0.0515
    row_subtile: float = 0.0532
    column_subtile: float = 0.0335
    tma_bandwidth: float = 224e3
    row_bandwidth: float = 124e3
    column_bandwidth: float = 56.6e3
    item_bandwidth: float = 14e3
    write_bandwidth: float = 12e6  # of all SMs together
    # Stream-K's fixup
    fixup: float = 0.556
    cluster_fixup: float = 0.0351
    fetch: float = 0.294  # of each further few splits
    elastic_fixup: float = 0.00349  # for each sum that a thread holds, in use or not
    partial_bandwidth: float = 204e3  # of one SM, to the workspace and back
    workspace_bandwidth: float = 3.37e6  # of all SMs together
    cluster_bandwidth: float = 40.7e3
    cluster_column: float = 0.0015  # for each column of each split that a warp adds up
    # The call
    launch: float = 1.49
    second_consumer: float = 0.153
    elastic_launch: float = 0.103
    cluster_launch: float = 0.00875  # for each CTA of a cluster
    hybrid_launch: float = 0.63
    overlap: float = 0.19  # saved where the next call's CTAs fit beside this one's
    copy_launch: float = 2.36
    copy_bandwidth: float = 1.95e6  # of what it writes
    # Energy, as the time for which it would draw the power limit
    tensor_energy: float = 3.38e-06
    smem_energy: float = 1.09e-08
    load_energy: float = 1.11e-08  # from L2 to an SM, whether or not others share the read
    l2_energy: float = 4.74e-08
    dram_energy: float = 8.84e-08
    zeros: float = 0.768  # a tile's energy on zeros, over that on data
    throttling: float = 0.388  # time grows with this power of the excess
    # A workspace is memory that the user's tensors could have had. Each byte must gain this much.
    workspace_price: float = 1e-09


RATES = Rates()
