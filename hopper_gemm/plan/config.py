"""`Config`: every choice about how a GEMM runs."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

MAX_STAGES = 16

_CLUSTER_SHAPES = {1: (1, 1), 2: (2, 1), 4: (2, 2), 8: (4, 2), 16: (4, 4)}
_CHOICES = {
    "tile_m": (64, 128, 192, 256),
    "tile_n": tuple(range(16, 257, 16)),
    "width": (None, *range(8, 257, 8)),
    "tile_k": (32, 64, 128, 256),
    "stages": (None, *range(2, MAX_STAGES + 1)),
    "traversal": ("serpentine", "raster"),
}
_COUNTS = ("sms", "workers", "max_splits")
_FLAGS = (
    *("hybrid", "reverse_k", "pingpong", "swap_ab"),
    *("stream_k", "atomic", "persistent", "presplit"),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a GEMM runs. The defaults are the hybrid 8+2 launch; docs/config.md explains each field.

    `str(config)` lists the fields that differ from the defaults, and `Config.parse` reads it back.
    """

    tile_m: int = 128
    tile_n: int = 256
    width: int | None = None
    tile_k: int = 64
    stages: int | None = None
    cluster: tuple[int, int] | int | None = (4, 2)
    hybrid: bool = True
    traversal: str = "serpentine"
    supertile_m: int = 2048
    reverse_k: bool = True
    sms: int | None = None
    pingpong: bool = False
    swap_ab: bool = False
    stream_k: bool = False
    max_splits: int | None = None
    atomic: bool = False
    workers: int | None = None
    persistent: bool = True
    presplit: bool = True
    _text: ClassVar[str]  # set on each instance; ClassVar keeps it out of the fields

    def __post_init__(self) -> None:
        object.__setattr__(self, "cluster", _cluster_shape(self.cluster))
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices or isinstance(value, float):
                _refuse(name, value, f"one of {', '.join(map(repr, choices))}")
        for name in _COUNTS:
            if getattr(self, name) is not None and not is_count(getattr(self, name)):
                _refuse(name, getattr(self, name), "a positive integer, or None")
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                _refuse(name, getattr(self, name), "True or False")
        if not is_count(self.supertile_m):
            _refuse("supertile_m", self.supertile_m, "a positive integer")
        if self.width is not None and self.width > self.tile_n:
            _refuse("width", self.width, f"at most tile_n, which is {self.tile_n}")
        if not self.stream_k and (self.atomic or self.max_splits is not None):
            _refuse("stream_k", False, "True, since atomic or max_splits is set")
        # Kept, since every call hashes it, and torch.compile can read it as one constant.
        object.__setattr__(self, "_text", _changed_fields(self))

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    @classmethod
    def parse(cls, text: str) -> "Config":
        """Reads text such as `tile_n=192,cluster=2x1,pingpong=true`."""
        names = [field.name for field in dataclasses.fields(cls)]
        values = {}
        for word in text.split(",") if text.strip() != "default" else ():
            name, equals, value = (part.strip() for part in word.lower().partition("="))
            if name not in names or not equals:
                raise ValueError(
                    f"config: cannot read {word!r}. Write name=value, with a name from: "
                    + ", ".join(names)
                )
            values[name] = _parse_value(value)
        return cls(**values)


def cluster_of(config: Config) -> tuple[int, int]:
    """A config's cluster as (rows, columns), which is how every config keeps it."""
    assert isinstance(config.cluster, tuple)
    return config.cluster


def width_of(config: Config) -> int:
    """The columns of B that a tile covers."""
    return config.width or config.tile_n


def is_count(value: object) -> bool:
    """Whether this is a positive integer, and not a bool."""
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _changed_fields(config: Config) -> str:
    """The fields that differ from the defaults, as text that `Config.parse` reads."""
    words = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value != field.default:
            text = f"{value[0]}x{value[1]}" if field.name == "cluster" else f"{value}"
            words.append(f"{field.name}={text}")
    return ",".join(words) or "default"


def _cluster_shape(cluster: Any) -> tuple[int, int]:
    """(rows, columns), from any of the ways to write a cluster."""
    if cluster is None:
        return 1, 1
    if is_count(cluster) and cluster in _CLUSTER_SHAPES:
        return _CLUSTER_SHAPES[cluster]
    if isinstance(cluster, tuple | list) and len(cluster) == 2:
        rows, cols = cluster
        if is_count(rows) and is_count(cols) and rows * cols in _CLUSTER_SHAPES:
            return rows, cols
    _refuse("cluster", cluster, "None, 2, 4, 8, 16, or a shape of that many CTAs such as (4, 2)")


def _parse_value(text: str) -> Any:
    """One field's value: a number, a shape, a flag, None or a word."""
    sizes = text.split("x")
    if all(size.isdecimal() for size in sizes):
        return int(text) if len(sizes) == 1 else tuple(map(int, sizes))
    return {"true": True, "false": False, "none": None}.get(text, text)


def _refuse(name: str, value: object, cure: str) -> NoReturn:
    raise ValueError(f"Config: {name}={value!r} is not possible. Use {cure}.")
