"""Which of our classes replaces which."""

from torch import nn

from hopper_gemm.nn.modules import Linear

Classes = dict[type[nn.Module], type[nn.Module]]


def uses_transformers(model: nn.Module) -> bool:
    bases = {base for module in model.modules() for base in type(module).__mro__}
    return any(base.__module__.startswith("transformers.") for base in bases)


def replacements(model: nn.Module) -> Classes:
    """Our class for each that we replace. `transformers` is imported only if the model uses it."""
    classes: Classes = {nn.Linear: Linear}
    if uses_transformers(model):
        from hopper_gemm.nn.hugging_face import CLASSES

        classes |= CLASSES
    return classes


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
