import pytest
from hypothesis import given

from hopper_gemm import Config
from tests.plan.strategies import configs


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tile_m", 100),
        ("tile_m", 128.0),
        ("tile_n", 264),
        ("tile_k", 48),
        ("stages", 1),
        ("cluster", 3),
        ("cluster", (8, 4)),
        ("cluster", "4x2"),
        ("cluster", True),
        ("hybrid", 1),
        ("traversal", "spiral"),
        ("supertile_m", 0),
        ("sms", 0),
        ("workers", -1),
    ],
)
def test_an_impossible_field_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name}=.*Use "):
        Config(**{name: value})


def test_stream_ks_options_need_it():
    with pytest.raises(ValueError, match="stream_k"):
        Config(atomic=True)


def test_a_cluster_may_be_given_by_its_size():
    shapes = [Config(cluster=size).cluster for size in (None, 1, 2, 4, 8, 16, [1, 2])]
    assert shapes == [(1, 1), (1, 1), (2, 1), (2, 2), (4, 2), (4, 4), (1, 2)]


@given(configs())
def test_text_round_trips(config):
    assert Config.parse(str(config)) == config


def test_text_is_read_as_people_type_it():
    assert Config.parse(" Tile_N = 192, cluster=2X1,pingpong=TRUE") == Config(
        tile_n=192, cluster=2, pingpong=True
    )
    assert Config.parse("default") == Config()
    with pytest.raises(ValueError, match=r"'tile=3'.*tile_m"):
        Config.parse("tile=3")
