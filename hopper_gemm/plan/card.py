"""What the planner knows about a card. The runtime asks the driver; a test can make one up."""

from typing import NamedTuple

CLUSTER_SIZES = (1, 2, 4, 8, 16)


class Card(NamedTuple):
    """One card's name, its SMs and how they form clusters, its L2 and its bandwidth."""

    name: str
    clusters: tuple[int, ...]  # how many fit at once, for each of CLUSTER_SIZES
    l2_bytes: int
    dram_bytes_per_second: float

    @property
    def sms(self) -> int:
        return self.clusters[0]

    def capacity(self, cluster_size: int) -> int:
        """How many clusters of this size fit at once."""
        return self.clusters[CLUSTER_SIZES.index(cluster_size)]


# For planning where there is no card to ask.
H100 = Card("H100 SXM (assumed)", (132, 66, 30, 15, 7), 50 << 20, 3.35e12)
H200 = Card("H200 (assumed)", (132, 66, 30, 15, 7), 60 << 20, 4.8e12)
