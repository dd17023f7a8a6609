"""The counts of `hopper-gemm run`: each process keeps its own, and the first sums them up."""

import contextlib
import json
import shutil
import sys
import uuid
from collections import Counter
from pathlib import Path

import hopper_gemm as hg
from hopper_gemm.bench.text import print_message
from hopper_gemm.ops.aten.accelerate import summary
from hopper_gemm.ops.aten.products import Product
from hopper_gemm.ops.aten.record import to_csv
from hopper_gemm.runtime import files


class Tally:
    """Turns `accelerate` on for the rest of the process, and `record` if there is a file for it."""

    def __init__(self, record: str | None) -> None:
        self._counts, self._recording = hg.accelerate(), hg.record()
        if record:
            self._recording.__enter__()

    def leave_in(self, folder: str) -> None:
        counts = self._counts.taken, self._counts.declined, list(self._recording.products.items())
        with contextlib.suppress(OSError):  # the first process has ended, and taken the folder away
            files.write(Path(folder, f"{uuid.uuid4().hex}.json"), json.dumps(counts).encode())


def sum_up(folder: str, record: str | None = None) -> None:
    """Prints the counts of every process that has ended, and saves their products."""
    taken, declined, products = 0, Counter[str](), Counter[Product]()
    for path in Path(folder).glob("*.json"):
        own_taken, own_declined, own_products = json.loads(path.read_bytes())
        taken += own_taken
        declined.update(own_declined)
        products.update({Product(*fields): count for fields, count in own_products})
    shutil.rmtree(folder, ignore_errors=True)
    lines = summary(taken, declined).splitlines()
    if record:
        try:
            files.write(Path(record), to_csv(products).encode())
            lines.append(f"The program's products are listed in {record}.")
        except OSError as error:
            lines.append(str(error))
    with contextlib.suppress(OSError, ValueError):  # the program may have closed stderr
        for line in lines:
            print_message(line)


if __name__ == "__main__":
    sum_up(*sys.argv[1:])
