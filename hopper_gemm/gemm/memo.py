"""The one memo of prepared calls, by everything that they depend on.

Looking one up and launching it is what keeps a warm call about as cheap as PyTorch's own.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from hopper_gemm.gemm.settings import Settings, snapshot
from hopper_gemm.plan.card import Card
from hopper_gemm.plan.hardware import TMA_ALIGNMENT
from hopper_gemm.runtime import rehearsal
from hopper_gemm.runtime.streams import Stream

Subject = TypeVar("Subject")
Prepared = TypeVar("Prepared")

_MAX_REMEMBERED = 8192
_prepared: dict[tuple[Any, ...], Any] = {}

forget = _prepared.clear  # has every later call planned again, as after a change to the tuning file


def recall(
    prepare: Callable[[Subject, Card, Settings], Prepared],
    subject: Subject,
    stream: Stream,
    options: Hashable,
    tensors: Sequence[Any],
) -> tuple[Prepared, list[int]]:
    """What `prepare` gave for an earlier subject like this one, or gives now; and the addresses.

    Two subjects are alike if they have equal `options`, and `tensors` that are laid out alike. Any
    tensor but the first may be None, and then has no address in the list.
    """
    settings, addresses = snapshot(tensors[0].dtype), []
    key: tuple[Any, ...] = prepare, stream.context, settings, options
    try:
        for x in tensors:
            if x is None:
                key += (None,)
            else:
                addresses.append(address := x.data_ptr())
                key += x.shape, x.stride(), x.dtype, x.get_device(), address % TMA_ALIGNMENT
        prepared = _prepared.get(key)
    except (RuntimeError, TypeError) as error:
        unreadable = error
    else:
        if prepared is None:
            if rehearsal.covers(tensors[0]):
                given = rehearsal.current().settings or Settings(*settings)
                prepared = prepare(subject, stream.context.card, given)
                return prepared, rehearsal.made_up_addresses(tensors)
            prepared = prepare(subject, stream.context.card, Settings(*settings))
            if len(_prepared) >= _MAX_REMEMBERED:
                forget()
            _prepared[key] = prepared
        return prepared, addresses
    # A sparse tensor, say. The checks explain it better.
    prepare(subject, stream.context.card, Settings(*settings))
    raise unreadable
