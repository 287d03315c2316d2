"""The headline's workloads under other conditions."""

from dataclasses import asdict, dataclass, replace

from modelzoo.runtime.requests.options import Options
from modelzoo.throughput.workloads import KINDS, USUAL_KINDS, Workload

VARIANTS = ("sampled", "batches", "long", "subclass", "stream", "first-token", "queue", "invariant")


@dataclass(frozen=True)
class Variant(Workload):
    #: What sets it apart, if anything.
    condition: str = ""
    empty_subclasses: bool = False
    batch_invariant: bool = False
    streams: bool = False

    @classmethod
    def named(cls, name: str, on_cpu: bool) -> list["Variant"]:
        plain = {kind: cls(**asdict(Workload.standard(kind, on_cpu))) for kind in KINDS}
        decode, offline, long = plain["decode"], plain["offline"], 2048 if on_cpu else 8192
        lengths = decode.prompt_lengths
        return {
            **{str(kind): [workload] for kind, workload in plain.items()},
            "queue": [replace(offline, condition="ten times the requests", prompt_lengths=offline.prompt_lengths * 10)],
            "sampled": [replace(decode, condition="top-p", sampling=Options(temperature=0.8, top_p=0.9))],
            "batches": [replace(decode, condition=f"batch {n}", prompt_lengths=lengths * n) for n in (2, 4, 8, 16, 32)],
            "long": [replace(decode, condition=f"context {long:,}", prompt_lengths=[long])],
            "subclass": [replace(decode, condition="empty subclasses", empty_subclasses=True)],
            "first-token": [
                replace(plain["prefill"], condition=f"one prompt of {n:,}", prompt_lengths=[n])
                for n in (2, 128, 512, 2048)
            ],
            "stream": [replace(decode, condition="streamed", streams=True)],
            "invariant": [
                replace(plain[kind], condition="batch-invariant", batch_invariant=True) for kind in USUAL_KINDS
            ],
        }[name]

    @property
    def label(self) -> str:
        return f"{self.kind}, {self.condition}" if self.condition else self.kind

    @property
    def has_peers(self) -> bool:
        is_usual = not (self.sampling["temperature"] or self.empty_subclasses or self.batch_invariant or self.streams)
        return not self.condition or (self.kind != "offline" and is_usual)
