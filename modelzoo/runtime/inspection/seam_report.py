"""What fuses in a model's decode step, found by running one."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from modelzoo.layers import Attention
from modelzoo.layers.dispatch.stock import why_changed
from modelzoo.layers.fusion.lora import is_lora
from modelzoo.layers.fusion.step import Branch, Fusion, Seam
from modelzoo.platforms import strict
from modelzoo.runtime.inspection.model_info import evaluating
from modelzoo.runtime.protocol import dummy_steps


@dataclass
class SeamReport:
    #: What the module's launch takes on, beside its own work.
    joined: list[str] = field(default_factory=list)
    #: Why it does not take on more.
    obstacle: str | None = None

    def __str__(self) -> str:
        joined = ", ".join(self.joined)
        if self.obstacle is None:
            return f"fused with {joined}" if joined else "one launch, with nothing to fuse"
        return f"fused only with {joined}, because {self.obstacle}" if joined else f"not fused, because {self.obstacle}"


def seams_of(model: nn.Module, served: nn.Module, device: torch.device) -> dict[str, SeamReport]:
    """For `served`, under the names that its modules have in `model`."""
    fusion = Fusion(served, device)
    log: list[Seam] = []
    fusion.log = log
    with torch.no_grad(), strict(False), evaluating(served.modules()):
        if reason := "the model has no weights to run" if device.type == "meta" else fusion.obstacle():
            return {"every seam": SeamReport(obstacle=reason)}
        for batch in dummy_steps(served, [(0, 1)]):
            fusion.run(batch)
        return _reports(log, {module: name for name, module in model.named_modules()}, served)


def _reports(log: list[Seam], names: dict[Any, str], served: nn.Module) -> dict[str, SeamReport]:
    def name_of(guest: Any) -> str:
        if isinstance(guest, nn.Module):
            return names.get(guest) or type(guest).__name__
        return guest if isinstance(guest, str) else getattr(guest, "__name__", type(guest).__name__)

    reports: dict[str, SeamReport] = {}
    unfused = {name_of(host) for host, guest, obstacle in log if obstacle and host is guest}
    for host, guest, obstacle in log:
        if obstacle is None and (isinstance(host, Branch) or name_of(host) in unfused):
            continue  # A branch only hands its norm and its residual on to its projections.
        report = reports.setdefault(name_of(host), SeamReport())
        if obstacle is not None:
            if isinstance(host, Branch) and name_of(host) not in unfused:
                report.joined = ["its own layers"]
            report.obstacle = report.obstacle or f"{'it' if host is guest else name_of(guest)} {obstacle}"
        elif guest is not host and (short := name_of(guest).rpartition(".")[2]) not in report.joined:
            report.joined.append(short)
    for parent in (module for module in served.modules() if not (is_lora(module) and names[module] in reports)):
        for child in parent.children():
            if isinstance(child, nn.Linear | Attention) and names[child] not in reports and why_changed(parent):
                reports[names[child]] = SeamReport(obstacle=f"{type(parent).__name__} calls it outside a seam")
    order = {name: index for index, name in enumerate(names.values())}
    return dict(sorted(reports.items(), key=lambda entry: order.get(entry[0], len(order))))
