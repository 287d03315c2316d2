"""Which of the user's modules must run as Python at every step, as far as their code shows. The probe finds more."""

from torch import nn

from modelzoo.platforms import platform_for
from modelzoo.runtime.inspection.model_info import ModelInfo, why_intercepted
from modelzoo.runtime.inspection.python_state import PythonState


def impure_by_sight(info: ModelInfo, whole: PythonState) -> dict[str, str]:
    """Why, by name. `whole` is the state of all the user's code."""
    if (reason := why_impure(info, whole)) is None:
        return {}
    found = {module: why_impure(info, info.python_state([module])) for module in info.user_modules}
    return by_name(info, {module: own for module, own in found.items() if own} or dict.fromkeys(found, reason))


def by_name(info: ModelInfo, reasons: dict[nn.Module, str]) -> dict[str, str]:
    """Innermost first, since a module's state includes its children's."""
    return {
        info.names[module]: reasons[module] for module in sorted(reasons, key=lambda each: -info.names[each].count("."))
    }


def why_impure(info: ModelInfo, state: PythonState) -> str | None:
    if state.is_opaque:
        return "uses something that cannot be watched, such as a file, the clock or another library"
    if state.effect is not None:
        return f"uses {state.effect}"
    if any(module not in info.names and why_intercepted(module) for module in state.modules):
        return "calls a module that has a hook"
    if info.device.type != "cpu" and any(tensor.is_cpu and tensor.numel() > 1 for tensor in state.tensors):
        return "reads a tensor on the host"
    if state.reads_memory and not platform_for(info.device).records_any_kernel:
        return "may compute outside PyTorch"
    return None
