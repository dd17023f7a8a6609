"""`record`: a list of the products that a program runs."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from hopper_gemm.ops.aten import interception
from hopper_gemm.ops.aten.products import DTYPES, Product
from hopper_gemm.runtime import files


class record:  # noqa: N801
    """A `with` block that lists the matrix products run in it, and changes no result.

    It sees PyTorch's and ours, forward and backward, on the CPU and on GPUs, in every thread. Print
    the object, read its `products`, or `save` it for `hopper-gemm bench --csv` and `tune --csv`.
    """

    def __init__(self) -> None:
        self._counts: Counter[Product] = Counter()

    def __enter__(self) -> "record":
        interception.stop_recording(self._counts)  # entered twice, it still counts a call once
        interception.start_recording(self._counts)
        return self

    def __exit__(self, *exception: object) -> None:
        interception.stop_recording(self._counts)

    @property
    def products(self) -> dict[Product, int]:
        """How often each product ran. Those that add up to the most FLOPs come first."""
        return _heaviest_first(dict(self._counts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a CSV file, without the products whose dtype we cannot run."""
        files.write(Path(path), to_csv(self.products).encode())

    def __str__(self) -> str:
        products = self.products
        total = sum(product.flops * count for product, count in products.items())
        width = max(map(len, map(str, products)), default=0)
        lines = [
            f"  {product!s:{width}} {count:9,} calls {product.flops * count / total:7.1%} of FLOPs"
            for product, count in products.items()
        ]
        return "\n".join([f"{sum(products.values()):,} products, of {len(lines):,} kinds", *lines])


def to_csv(products: Mapping[Product, int]) -> str:
    """The count is a row's name, which `bench` shows beside its figures."""
    rows = [
        (*product, f"{count} call{'s' if count > 1 else ''}")
        for product, count in _heaviest_first(products).items()
        if product.dtype in DTYPES
    ]
    return "".join(",".join(map(str, row)) + "\n" for row in [(*Product._fields, "name"), *rows])


def _heaviest_first(products: Mapping[Product, int]) -> dict[Product, int]:
    return dict(sorted(products.items(), key=lambda item: (-item[0].flops * item[1], item[0])))
