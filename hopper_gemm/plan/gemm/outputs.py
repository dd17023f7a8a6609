"""How the epilogue's tensors look to the kernel."""

from hopper_gemm.plan.dtypes import ITEM_BYTES
from hopper_gemm.plan.float8.blocks import scales_shape
from hopper_gemm.plan.gemm.groups import COLUMNS, ROWS, clippable
from hopper_gemm.plan.gemm.problem import Problem
from hopper_gemm.plan.gemm.spec import (
    BY_COLUMNS,
    BY_ITEMS,
    BY_ROWS,
    BY_TMA,
    EpilogueSpec,
    GemmSpec,
    Input,
)
from hopper_gemm.plan.hardware import TMA_ALIGNMENT, VECTOR_ITEMS, WARP_ROWS
from hopper_gemm.plan.integers import ceil_div
from hopper_gemm.plan.layout import Layout, Matrix, kernel_layout, tma_layout
from hopper_gemm.plan.program import ADD, DISCARD, PAD, SCALES


def can_address(problem: Problem) -> bool:
    """Whether every input's and output's batch axes fit into the kernel's two."""
    return all(kernel_layout(matrix.layout) for matrix in (*problem.outs, *problem.inputs))


def stores_by_tma(problem: Problem) -> bool:
    """Whether TMA can store every output. Rows must end on 16 bytes too, unless they are padded."""
    sizes, delivery = [ITEM_BYTES[x] for x in problem.out_dtypes], problem.program.delivery
    if delivery == DISCARD or (problem.n * min(sizes) % TMA_ALIGNMENT and delivery != PAD):
        return False
    return all(map(tma_layout, problem.outs, sizes))


def stores_of(problem: Problem) -> tuple[str, str]:
    """The fastest way to store a tile; and an elastic one, whose edge TMA's boxes cannot follow."""
    is_8_bit = min(ITEM_BYTES[x] for x in problem.out_dtypes) == 1
    takes_vectors = problem.program.delivery != ADD and not is_8_bit
    if problem.gaps:
        are_whole = all(gap.items % VECTOR_ITEMS == 0 for gap in problem.gaps)
        return (BY_ROWS if are_whole and stores_by_tma(problem) else BY_ITEMS,) * 2
    if stores_by_tma(problem) and not _cuts_columns(problem):
        return BY_TMA, BY_ROWS if takes_vectors else BY_ITEMS
    transposed = problem._replace(outs=tuple(map(Matrix.transposed, problem.outs)))
    store = BY_COLUMNS if takes_vectors and stores_by_tma(transposed) else BY_ITEMS
    return store, store


def epilogue_spec(problem: Problem) -> EpilogueSpec:
    """The problem's epilogue, as the kernel is compiled for it."""
    periods = problem.periods or [0] * len(problem.inputs)
    inputs = tuple(map(_input, problem.inputs, problem.input_dtypes, periods))
    if _cuts_columns(problem):
        inputs = tuple(x._replace(is_paired=False) for x in inputs)
    program = problem.program
    has_axes = program.reductions or program.reads_rows or program.reads_columns or program.is_gated
    return EpilogueSpec(program, inputs, is_transposed=problem.is_swapped and bool(has_axes))


def layouts(problem: Problem, spec: GemmSpec) -> list[list[Layout]]:
    """The layouts of the inputs, of the output matrices, and of the reductions' partial results."""
    inputs = [kernel_layout(matrix.layout) for matrix in problem.inputs]
    matrices = [
        tma_layout(matrix, ITEM_BYTES[dtype]) if spec.tma_store else kernel_layout(matrix.layout)
        for matrix, dtype in zip(problem.outs, problem.out_dtypes, strict=True)
    ]
    if spec.group_axis == ROWS and spec.tma_store:
        matrices = [layout and clippable(layout) for layout in matrices]
    partials = [partial(problem, spec, kind)[1] for _, kind in problem.program.reductions]
    return [[layout for layout in group if layout] for group in (inputs, matrices, partials)]


def partial(problem: Problem, spec: GemmSpec, kind: str) -> tuple[tuple[int, int], Layout]:
    """The shape of a reduction's partial results, which are reduced along axis 0, and their layout.

    Each warp writes its own for each tile, so the sum is the same each time. Columns are reduced
    over the batch.
    """
    if kind == SCALES:  # which need no reducing, and are column-major
        assert problem.program.block
        rows, cols = scales_shape((problem.m, problem.n), problem.program.block)
        return (cols, rows), Layout(rows, cols, 1, rows, (1, 1), (0, 0))
    keeps_rows = spec.epilogue.keeps_rows(kind)
    length = problem.m if keeps_rows else problem.n
    parts = ceil_div(problem.n, spec.out_cols) if keeps_rows else ceil_div(problem.m, WARP_ROWS)
    if spec.group_axis == ROWS:  # a row's parts lie together, like the columns of its result
        return (parts, length), Layout(length, parts, parts, 1, (1, 1), (0, 0))
    if kind.startswith("row"):
        shape, batch_stride = (parts, problem.batch * length), length
    else:
        shape, batch_stride = (problem.batch * parts, length), parts * length
    inner = (*problem.out.layout.batches, 1)[0]
    batches = (inner, problem.batch // inner), (batch_stride, inner * batch_stride)
    layout = Layout(parts, length, shape[1], 1, *batches)
    return shape, layout.transposed() if keeps_rows else layout


def _cuts_columns(problem: Problem) -> bool:
    """Whether a tile may start at any column, which suits neither vectors nor TMA."""
    return problem.grouping is not None and problem.grouping.axis == COLUMNS


def _input(matrix: Matrix, dtype: str, period: int) -> Input:
    """How the kernel reads this input."""
    layout = matrix.layout
    are_even = all(n % 2 == 0 for n in (layout.cols, layout.row_stride, *layout.batch_strides))
    is_paired = matrix.aligned and layout.col_stride == 1 and are_even
    return Input(dtype, layout.row_stride != 0, layout.col_stride != 0, is_paired, period)
