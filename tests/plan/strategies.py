"""Cluster shapes, and a Hypothesis strategy that draws configs."""

from hypothesis import strategies as st

from hopper_gemm import Config

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 1), (1, 8)]


@st.composite
def configs(draw):
    stream_k = draw(st.booleans())
    return Config(
        tile_m=draw(st.sampled_from([64, 128, 256])),
        tile_n=draw(st.sampled_from([64, 128, 192])),
        width=draw(st.sampled_from([None, None, None, 24, 64])),
        tile_k=draw(st.sampled_from([32, 64, 128])),
        cluster=draw(st.sampled_from(CLUSTERS)),
        hybrid=draw(st.booleans()),
        traversal=draw(st.sampled_from(["serpentine", "raster"])),
        supertile_m=draw(st.sampled_from([1, 700, 2048, 10**6])),
        reverse_k=draw(st.booleans()),
        swap_ab=draw(st.booleans()),
        stream_k=stream_k,
        max_splits=draw(st.none() | st.integers(1, 9)) if stream_k else None,
        atomic=stream_k and draw(st.booleans()),
        **draw(
            st.just({})
            | st.just({"persistent": False})
            | st.fixed_dictionaries({"sms": st.integers(1, 140)})
            | st.fixed_dictionaries({"workers": st.integers(1, 150), "persistent": st.booleans()})
        ),
    )
