"""A piece's arguments at fixed addresses, padded to the step's shape."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelzoo.layers import RaggedBatch, Rotation

_ROTATION_FIELDS = 4


class Unfit(Exception):
    """An argument that a graph could not be given anew at each step."""


class Given(NamedTuple):
    """What a piece's arguments hold."""

    #: By its id: each tensor, and the buffer that the graph reads in its place.
    copies: dict[int, tuple[Tensor, Tensor]]
    modules: dict[nn.Module, None]


class _Angles(NamedTuple):
    """A rotation's tensors when they were copied, and the rotation that graphs are given."""

    cos: Tensor
    sin: Tensor
    versions: tuple[int, int]
    padded: Rotation


class Buffers:
    """Pieces run one at a time, so they share the memory for their inputs and their results."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}
        self._angles: dict[nn.Module, _Angles] = {}

    def start_step(self, padded: RaggedBatch) -> RaggedBatch:
        self.padded, self.batch = padded, padded.without_padding()
        self.rows, self._tokens = len(self.batch.token_ids), len(padded.token_ids)
        self._angles.clear()
        return self.batch

    def layout_of(self, value: Any, given: Given) -> Hashable:
        """What a graph freezes of an argument."""
        if (kind := type(value)) is Tensor:
            if (copied := given.copies.get(id(value))) is None:
                copied = given.copies[id(value)] = value, self._input(len(given.copies), value)
            return id(copied[1])
        if kind is Rotation:
            if value.rope in given.modules:  # Each rope has one buffer.
                raise Unfit
            given.modules[value.rope] = None
            return id(self._padded_rotation(value).cos)
        if kind is list:  # A stack's rotations, which are mostly one.
            layouts = {each: self.layout_of(each, given) for each in dict.fromkeys(value)}
            return tuple(map(layouts.get, value))
        if value is self.batch and not value.carries_extras():
            return RaggedBatch
        if isinstance(value, nn.Module):
            given.modules[value] = None
        elif value is not None and kind is not bool:
            raise Unfit
        return value

    def padded_value(self, value: Any, given: Given) -> Any:
        if type(value) is Tensor:
            return given.copies[id(value)][1]
        if type(value) is Rotation:
            return self._padded_rotation(value)
        if type(value) is list:
            return [self.padded_value(each, given) for each in value]
        return self.padded if value is self.batch else value

    def _padded_rotation(self, rotation: Rotation) -> Rotation:
        """All the pieces of a step share one copy of the angles."""
        cos, sin, rope = rotation.cos, rotation.sin, rotation.rope
        is_usual = len(vars(rotation)) == _ROTATION_FIELDS and rotation.positions is self.batch.positions
        if not is_usual or type(cos) is not Tensor or type(sin) is not Tensor:
            raise Unfit
        known, versions = self._angles.get(rope), (cos._version, sin._version)
        if known is None or known.cos is not cos or known.sin is not sin or known.versions != versions:
            padded = object.__new__(Rotation)
            padded.rope, padded.positions = rope, self.padded.positions
            padded.cos, padded.sin = self._input((rope, "cos"), cos), self._input((rope, "sin"), sin)
            padded.cos[: self.rows], padded.sin[: self.rows] = cos, sin
            known = self._angles[rope] = _Angles(cos, sin, versions, padded)
        return known.padded

    def _input(self, name: Hashable, like: Tensor) -> Tensor:
        key = name, self._tokens, self.rows, like.shape, like.dtype, like.device, like.layout
        if (buffer := self._buffers.get(key)) is None:
            if not has_rows(like, self.rows) or like.device != self.batch.cache.device:
                raise Unfit
            buffer = self._buffers[key] = self.shared(name, like)
        return buffer

    def shared(self, name: Hashable, like: Tensor) -> Tensor:
        key = name, shape, _ = name, (self._tokens, *like.shape[1:]), like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(shape)
        return self._buffers[key]


def has_rows(value: Any, rows: int) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and value.shape[:1] == (rows,)
