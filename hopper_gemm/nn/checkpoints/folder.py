"""A checkpoint's files: its JSON, and its tensors by name."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

AGAIN = "Download or save the checkpoint again."


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}. Mend it, or download it again.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} holds no JSON object. Mend it, or download it again.")
    return document


class Tensors:
    """The tensors that have not been taken yet. Each is read only when it is taken."""

    def __init__(self, folder: Path, files: dict[str, Any], device: torch.device) -> None:
        """`files` has the open file for each key."""
        self.folder, self._files, self._device = folder, files, device
        self._keys = {key: key for key in files}  # by the model's name for it

    def rename(self, name_of: Callable[[str], str]) -> None:
        self._keys = {name_of(key): key for key in self._files}

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._keys))

    def spelling(self, name: str) -> str:
        """The name as the checkpoint has it, for a message."""
        return self._keys.get(name, name)

    def take(self, name: str) -> Tensor:
        if name not in self._keys:
            raise ValueError(
                f"{self.folder} lacks the tensor {name}, which the model of its config.json needs. "
                f"{AGAIN}"
            )
        key = self._keys.pop(name)
        # A copy, since the tensor maps a file that may be overwritten.
        tensor: Tensor = self._files[key].get_tensor(key).to(self._device, copy=True)
        return tensor

    def take_any(self, name: str) -> Tensor | None:
        return self.take(name) if name in self else None


@contextlib.contextmanager
def open_tensors(folder: Path, device: torch.device) -> Iterator[Tensors]:
    """Every file is opened, and so checked, before any tensor is read."""
    files: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path, listed in _shards(folder).items():
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is damaged ({error}). {AGAIN}") from None
            keys = file.keys()
            if lost := sorted(listed.difference(keys)):
                raise ValueError(f"{path} lacks {lost[0]}, which the index puts there. {AGAIN}")
            files |= dict.fromkeys(listed or keys, file)
        yield Tensors(folder, files, device)


def _shards(folder: Path) -> dict[Path, set[str]]:
    """Each file, with the keys that an index gives it. AutoGPTQ names files after its settings."""
    usual = [folder / "model.safetensors", folder / "model.safetensors.index.json"]
    found = [path for path in usual if path.exists()][:1]
    found = found or sorted(folder.glob("*.safetensors.index.json"))
    found = found or sorted(folder.glob("*.safetensors"))
    if not found:
        raise FileNotFoundError(
            f"{folder} has no model.safetensors. Download it, or save a .bin file as safetensors."
        )
    if len(found) > 1 or "-of-" in found[0].name:
        raise FileNotFoundError(
            f"{folder} has {found[0].name}, but no model.safetensors.index.json. Download that "
            "too, or name the one file of weights model.safetensors."
        )
    return _indexed(found[0]) if found[0].suffix == ".json" else {found[0]: set()}


def _indexed(index: Path) -> dict[Path, set[str]]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files. {AGAIN}")
    shards: dict[Path, set[str]] = {}
    for key, name in places.items():
        shards.setdefault(index.parent / name, set()).add(key)
    for path in shards:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, and {index.name} lists it. Download it.")
    return shards
