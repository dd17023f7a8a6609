"""Pieces that pass their value on unchanged, and also write it out, whole or reduced."""

from typing import Any

from hopper_gemm.epilogues.base import Epilogue


class Keep(Epilogue):
    """Returns the value at this point too, such as the one before an activation."""

    outputs = ("full",)
    differentiable = True

    def apply(self, x: Any) -> Any:
        return x, x


class RowSum(Keep):
    """Returns each row's sum too, in fp32."""

    outputs = ("row_sum",)


class RowMax(Keep):
    """Returns each row's maximum too, in fp32."""

    outputs = ("row_max",)


class ColumnSum(Keep):
    """Returns each column's sum over all rows and batches too, in fp32: a bias's gradient."""

    outputs = ("column_sum",)


class ColumnMax(Keep):
    """Returns each column's maximum over all rows and batches too, in fp32."""

    outputs = ("column_max",)
