"""`Projected`: queries or keys on their way from a projection to the rotation."""

from typing import Any

from torch import Tensor

from hopper_gemm.nn.lazy.value import Lazy


class Projected(Lazy):
    """Columns of a projection, perhaps split into heads, normed and transposed, in that order.

    `call` is the call of the attention module. `columns` count through queries, keys and values,
    whether one layer makes them or three.
    """

    def __init__(
        self,
        call: Any,
        layer: str,
        columns: tuple[int, int],
        head_size: int = 0,
        head_norm: str = "",
        is_transposed: bool = False,
    ) -> None:
        self.call, self.layer, self.columns = call, layer, columns
        self.head_size, self.head_norm, self.is_transposed = head_size, head_norm, is_transposed

    def __getitem__(self, index: Any) -> Any:
        is_flat = self.known is None and not self.head_size
        if is_flat and type(index) is tuple and len(index) == 2 and index[0] is Ellipsis:
            cut = index[1]
            if type(cut) is slice and cut.step is None:
                columns = range(*self.columns)[cut]
                return self.call.columns(self.layer, (columns.start, columns.stop))
        return self.tensor()[index]

    def view(self, *shape: Any) -> Any:
        sizes = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if self.known is None and not self.head_size and len(sizes) == 4:
            width, (count, size) = self.columns[1] - self.columns[0], sizes[2:]
            is_whole = size > 0 and width % size == 0 and count in (-1, width // size)
            if is_whole and sizes[:2] == self.call.tokens:
                return Projected(self.call, self.layer, self.columns, size)
        return self.tensor().view(*shape)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.known is not None or not self.head_size or (dim0, dim1) not in ((1, 2), (2, 1)):
            return self.tensor().transpose(dim0, dim1)
        heads = self.head_size, self.head_norm, not self.is_transposed
        return Projected(self.call, self.layer, self.columns, *heads)

    def normed(self, name: str) -> "Projected | None":
        if self.known is not None or not self.head_size or self.head_norm:
            return None
        heads = self.head_size, name, self.is_transposed
        return Projected(self.call, self.layer, self.columns, *heads)

    def steps(self) -> tuple[tuple[int, int], int, str] | None:
        """What has been done to it, if it is ready for the rotation."""
        is_ready = self.known is None and self.is_transposed
        return (self.columns, self.head_size, self.head_norm) if is_ready else None

    def compute(self) -> Tensor:
        x: Tensor = self.call.project(self.layer, self.columns)
        if self.head_size:
            x = x.unflatten(-1, (-1, self.head_size))
        if self.head_norm:
            x = self.call.normalize(self.head_norm, x)
        return x.transpose(1, 2) if self.is_transposed else x
