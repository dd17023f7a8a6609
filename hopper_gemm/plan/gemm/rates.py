"""The cost model's constants. `python -m perf.planner fit` finds them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are in microseconds, and bandwidths in bytes a microsecond."""

    # A K step, in the consumers
    clock: float = 1620.0
    smem_bandwidth: float = 314e3
    lone_step: float = 0.025  # more, where one warpgroup has one slab and nobody fills its gaps
    three_consumers: float = 1.04  # their time, over that of two
    elastic_promotion: float = 0.0516  # more, for FP8
    promoting_terms: float = 1.2  # the time of split fp32, over that of its bare products
    splitting_a: float = 0.00634  # in the kernel, for each item of K
    splitting_b: float = 5.74e-05  # and for each item of B that a warpgroup splits
    sharing: float = 1.58  # their time, where two CTAs share an SM
    # A K step, in the producer
    load_latency: float = 0.85
    request: float = 0.000857  # TMA's, for up to a cache line
    filled_line: float = 0.00143  # more, for one that lies past the matrix
    thin_line: float = 0.00197  # more, for one that the matrix ends in
    tiny_k: float = 0.00694  # more, for a row of only 16 bytes
    # Memory
    gpc_bandwidth: float = 1.09e6
    coalescing: float = 0.555  # the part of a GPC's repeated plain loads that L2 serves as one
    multicast_load: float = 0.927  # its time, over that of a plain one
    packing: float = 0.901  # the clusters that the fullest GPC has beyond the mean
    dram_efficiency: float = 0.879
    imbalance: float = 0.0896  # DRAM's extra time for idle SMs, once some TPCs have two CTAs
    l2_usable: float = 0.55
    # A tile's store
    tile: float = 0.178  # from its last WGMMA to its epilogue
    turn: float = 0.303  # from one ping-pong consumer to the other
    deferred_store: float = 0.787  # its pause, over that of a plain one
    tma_subtile: float = 0.0279
    row_subtile: float = 0.0797
    column_subtile: float = 0.0454
    tma_bandwidth: float = 221e3
    row_bandwidth: float = 349e3
    column_bandwidth: float = 66.8e3
    item_bandwidth: float = 14e3
    write_bandwidth: float = 10.6e6  # of all SMs together
    # Stream-K's fixup
    fixup: float = 0.543
    cluster_fixup: float = 0.0247
    fetch: float = 0.286  # of each further few splits
    elastic_fixup: float = 0.00362  # for each sum that a thread holds, in use or not
    partial_bandwidth: float = 146e3  # of one SM, to the workspace and back
    workspace_bandwidth: float = 3.25e6  # of all SMs together
    cluster_bandwidth: float = 38e3
    cluster_column: float = 0.00158  # for each column of each split that a warp adds up
    # The call
    launch: float = 1.57
    second_consumer: float = 0.113
    elastic_launch: float = 0.0969
    cluster_launch: float = 0.0107  # for each CTA of a cluster
    hybrid_launch: float = 0.653
    overlap: float = 0.264  # saved where the next call's CTAs fit beside this one's
    copy_launch: float = 2.31
    copy_bandwidth: float = 1.83e6  # of what it writes
    # Energy, as the time for which it would draw the power limit
    tensor_energy: float = 3.38e-06
    smem_energy: float = 1.09e-08
    load_energy: float = 1.11e-08  # from L2 to an SM, whether or not others share the read
    l2_energy: float = 4.74e-08
    dram_energy: float = 8.84e-08
    throttling: float = 0.388  # time grows with this power of the excess
    # A workspace is memory that the user's tensors could have had. Each byte must gain this much.
    workspace_price: float = 1e-09


RATES = Rates()
