"""A language model's head: the GEMMs that measure its logits, and those of its gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hopper_gemm.epilogues import softmax
from hopper_gemm.epilogues.add import Bias
from hopper_gemm.epilogues.base import Chain, Epilogue
from hopper_gemm.epilogues.condition import OnlyIf
from hopper_gemm.epilogues.scale import ColumnScale, RowScale, Scale
from hopper_gemm.epilogues.taps import ColumnSum, RowMax, RowSum
from hopper_gemm.gemm import engine
from hopper_gemm.gemm.request import Operand, Options, Request
from hopper_gemm.ops.classifier import tokens
from hopper_gemm.ops.classifier.objective import Statistics
from hopper_gemm.plan.classifier.route import Sizes
from hopper_gemm.plan.program import ADD, DISCARD, PAD, STORE

Tensor = torch.Tensor

_LARGEST_ENTRY = 1024  # the entropy's term may make it twenty times that, which fp16 still holds


class Wanted(NamedTuple):
    total: bool = False
    entropy: bool = False
    argmax: bool = False


class Measured(NamedTuple):
    statistics: Statistics
    columns: Tensor  # the targets, as floats
    shifts: Tensor
    largest: Tensor | None = None  # logit, and
    argmax: Tensor | None = None  # its column, as a float

    @staticmethod
    def of(vectors: Sequence[Any]) -> "Measured":
        return Measured(Statistics(*vectors[:4]), *vectors[4:])

    @staticmethod
    def joined(parts: Sequence["Measured"], interleaves: bool = False) -> "Measured":
        if len(parts) == 1:
            return parts[0]
        join = (lambda each: torch.stack(each, 1).flatten()) if interleaves else torch.cat
        return Measured.of(join_fields([part.vectors for part in parts], join))

    @property
    def vectors(self) -> tuple[Tensor | None, ...]:
        return *self.statistics, *self[1:]


class Gradients(NamedTuple):
    """Where they go. One that is None is not computed."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None  # in fp32

    @staticmethod
    def of(grads: Sequence[Tensor], needed: Sequence[bool]) -> "Gradients":
        return Gradients._make(x if y else None for x, y in zip(grads, needed, strict=True))


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    class_weight: Tensor | None
    cap: float  # or 0
    scale: float  # 1 over the temperature

    def sizes(self, x: Tensor, budget: int | None) -> Sizes:
        return Sizes.of(x.shape[0], self.weight.shape[0], x.shape[1], x.element_size(), budget)

    def can_keep(self, wanted: Wanted) -> bool:
        """Whether the gradient is made of the stored exponentials, which need bf16's range."""
        is_linear = not wanted.entropy and not (wanted.total and self.cap)
        return is_linear and self.weight.dtype != torch.float16

    def measure(
        self, x: Tensor, target: Tensor, wanted: Wanted, exponentials: Tensor | None = None
    ) -> Measured:
        """One GEMM; and a second, which the device skips unless a row was out of range."""
        targets = tokens.find_targets(x, self.weight, self.bias, target, self.cap, self.scale)
        shifts, columns = targets.shifts.unsqueeze(1), targets.columns.unsqueeze(1)
        pieces = [*self._logits(), RowMax(), *[softmax.RowArgmax()] * wanted.argmax]
        if wanted.total:
            weights = self.class_weight
            pieces.append(RowSum() if weights is None else softmax.WeightedRowSum(weights))
        if wanted.entropy:
            pieces.append(softmax.ExponentialWithMoment(shifts, columns))
        elif self.cap and exponentials is not None:
            pieces.append(softmax.CappedExponential(shifts, columns, self._tightness))
        else:
            pieces.append(softmax.Exponential(shifts, columns))

        flags = targets.flags.unbind()
        delivery = DISCARD if exponentials is None else PAD
        pieces.append(OnlyIf(flags[0]))
        request = _request(x, self.weight.T, exponentials, pieces, delivery, keeps_partials=True)
        partials: list[Tensor] = []
        others = torch.empty_like(targets.logits)
        for turn, flag in enumerate(flags):
            if x.is_cpu and not flag:
                break
            request.inputs, request.outs = [*request.inputs[:-1], flag], partials
            _, *partials = engine.run(request)
            tokens.total_rows(partials[0], partials[-1 - wanted.entropy], targets, turn, others)

        total = partials[1 + wanted.argmax].sum(0) if wanted.total else None
        entropy = _entropy(*partials[-2:]) if wanted.entropy else None
        statistics = Statistics(targets.logits, others, total, entropy)
        best = _argmax(*partials[:2]) if wanted.argmax else ()
        return Measured(statistics, targets.columns, targets.shifts, *best)

    def differentiate(
        self,
        x: Tensor,
        exponentials: Tensor,
        measured: Measured,
        slopes: Statistics,
        into: Gradients,
        adds: bool = False,
    ) -> None:
        """Two GEMMs on the stored exponentials. With `adds`, the head's gradients accumulate."""
        (logits, others, *_), slopes = measured.statistics, self._unscaled(slopes)
        of_target = slopes.target
        if self.cap:
            of_target = of_target * softmax.cap_derivative(logits, self._tightness)
        factors, scaled = tokens.scale_tokens(
            x if into.weight is not None else x[:, :0],
            exponentials,
            *(measured.columns, measured.shifts, others, of_target, slopes.others),
        )
        delivery, of_total = ADD if adds else STORE, slopes.total
        if into.x is not None:
            pieces: list[Epilogue] = [RowScale(factors.unsqueeze(1))]
            if of_total is not None:
                mixture = _row_times(self._class_weights(), self.weight)
                pieces.append(softmax.AddOuter(of_total[:, None], mixture))
            _multiply(exponentials, self.weight, into.x, pieces)
        if into.weight is not None:
            pieces = []
            if of_total is not None:
                pieces = [softmax.AddOuter(self._class_weights()[:, None], _row_times(of_total, x))]
            _multiply(exponentials.T, scaled, into.weight, pieces, delivery)
        if into.bias is not None:
            grad = _row_times(factors, exponentials)
            if of_total is not None:
                grad += of_total.sum() * self._class_weights()
            (into.bias.add_ if adds else into.bias.copy_)(grad)

    def recompute(
        self,
        x: Tensor,
        measured: Measured,
        slopes: Statistics,
        into: Gradients,
        slices: Sequence[slice],
    ) -> None:
        """Three GEMMs for each slice of the classes. With several slices, `into.x` is fp32."""
        slopes, buffer = self._unscaled(slopes), tokens.scratch_matrix(x, len(x), slices[0].stop)
        unit = _unit_of(slopes)
        slopes = Statistics._make(None if each is None else each / unit for each in slopes)
        for classes in slices:
            own: list[Any] = [None if each is None else each[classes] for each in self[:3]]
            head = Head._make([*own, self.cap, self.scale])
            pieces = [*head._logits(), head._softmax_gradient(measured, slopes, classes.start)]
            pieces += [ColumnSum()] * (into.bias is not None)
            grad, *sums = _multiply(x, head.weight.T, buffer[:, : len(head.weight)], pieces, PAD)
            if into.x is not None:
                _multiply(
                    grad, head.weight, into.x, [ColumnScale(unit)], ADD if classes.start else STORE
                )
            if into.weight is not None:
                _multiply(grad.T, x, into.weight[classes], [ColumnScale(unit)])
            if into.bias is not None:
                into.bias[classes] = sums[0] * unit

    @property
    def _tightness(self) -> float:
        return 1 / (self.cap * self.scale) if self.cap else 0.0

    def _logits(self) -> list[Epilogue]:
        pieces: list[Epilogue] = [] if self.bias is None else [Bias(self.bias)]
        pieces += [softmax.SoftCap(self.cap)] * bool(self.cap)
        return pieces + [Scale(self.scale)] * (self.scale != 1)

    def _unscaled(self, slopes: Statistics) -> Statistics:
        """Through the temperature."""
        if self.scale == 1:
            return slopes
        return Statistics._make(x if x is None else x * self.scale for x in slopes)

    def _class_weights(self) -> Tensor:
        if self.class_weight is None:
            return self.weight.new_ones(len(self.weight), dtype=torch.float32)
        return self.class_weight

    def _softmax_gradient(self, measured: Measured, slopes: Statistics, first: int) -> Epilogue:
        of_target, of_others, of_total, of_entropy = slopes
        _, others, _, entropy = measured.statistics
        if of_entropy is not None and entropy is not None:
            of_others = of_others - of_entropy * entropy
        rows = [measured.columns - first, others, of_target, of_others]
        if of_total is None and of_entropy is None and not self.cap:
            return softmax.SoftmaxGrad(*(x[:, None] for x in rows))
        rows += [torch.zeros_like(of_target) if x is None else x for x in (of_entropy, of_total)]
        fields: list[Any] = [*(x[:, None] for x in rows), self._class_weights(), self._tightness]
        return softmax.FullSoftmaxGrad(*fields)


def join_fields(
    records: Sequence[Sequence[Tensor | None]], join: Callable[[Any], Tensor]
) -> list[Any]:
    """Each field of the records, joined; or None, where they lack it."""
    return [None if each[0] is None else join(each) for each in zip(*records, strict=True)]


def new_gradients(
    x: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    x_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Of x, the weight and the bias. An operator cannot return None, so the unneeded are empty."""
    shapes, dtypes = (x.shape, weight.shape, weight.shape[:1]), (x_dtype, weight_dtype, bias_dtype)
    return [
        x.new_empty(shape if is_needed else (0,), dtype=dtype)
        for shape, dtype, is_needed in zip(shapes, dtypes, needed, strict=True)
    ]


def _request(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    pieces: Sequence[Epilogue],
    delivery: str,
    keeps_partials: bool = False,
) -> Request:
    return Request.with_epilogue(
        Operand(a),
        Operand(b),
        Chain(tuple(pieces)),
        out,
        out_dtype=None if out is None else out.dtype,
        delivery=delivery,
        keeps_partials=keeps_partials,
    )


def _multiply(
    a: Tensor, b: Tensor, out: Tensor, pieces: Sequence[Epilogue], delivery: str = STORE
) -> list[Tensor]:
    return engine.run(_request(a, b, out, pieces, delivery))


def _row_times(vector: Tensor, matrix: Tensor) -> Tensor:
    """In two terms: where a vector's elements are equal, their rounding would not average out."""
    high = vector.to(matrix.dtype)
    terms = torch.stack([high, (vector - high).to(matrix.dtype)])
    [products] = engine.run(
        Request(Operand(terms), Operand(matrix), Options(out_dtype=torch.float32))
    )
    return products.sum(0)


def _unit_of(slopes: Statistics) -> Tensor:
    """What the logits' gradient is stored in multiples of.

    Most targets' entries then round to a power of two, not all the same way; and fp16 has room.
    """
    sizes = torch.stack([x for x in slopes if x is not None]).abs().nan_to_num(0, 0)
    return (sizes.amax() / _LARGEST_ENTRY).clamp(min=torch.finfo(torch.float32).tiny)


def _entropy(sums: Tensor, moments: Tensor) -> Tensor:
    total = sums.sum(0)
    return (total.log() - moments.sum(0) / total).where(total != 0, 0)


def _argmax(maxima: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    largest, part = maxima.max(0)
    return largest, indices.gather(0, part[None])[0]
