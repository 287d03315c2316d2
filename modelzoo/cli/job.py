"""What every command that loads a model starts with."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import modelzoo
from modelzoo.cli.launcher import Launch
from modelzoo.cli.settings import compose_settings

if TYPE_CHECKING:
    from modelzoo.models import CausalLM
    from modelzoo.runtime import Engine


class Job:
    def __init__(self, arguments: Namespace) -> None:
        self.settings = compose_settings(arguments.words, arguments.config)
        if arguments.imports or self.settings["model"]["parts"]:
            sys.path.append(os.getcwd())  # Last, so that the folder cannot shadow an installed package.
        for name in arguments.imports:
            try:
                import_module(name)
            except ModuleNotFoundError as error:
                raise ValueError(f"--import {name} failed: {error}.") from error
        if getattr(arguments, "stop", None):
            self.settings["sampling"]["stop"] = arguments.stop
        self.launch = Launch(self.settings["model"])

    @property
    def has_random_weights(self) -> bool:
        return "source" not in self.settings["model"]

    def model(self) -> CausalLM:
        arguments = dict(self.settings["model"])
        return resolve_name(arguments.pop("_target_"))(**arguments)

    def stand_in_tokenizer(self) -> Any:
        """None for a checkpoint, which has its own."""
        from modelzoo.checkpoint.tokenizer import byte_tokenizer

        return byte_tokenizer() if self.has_random_weights else None

    def engine(self) -> Engine:
        return modelzoo.Engine(self.model(), tokenizer=self.stand_in_tokenizer(), **self.settings["engine"])
