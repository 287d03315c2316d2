"""Which platform serves a device."""

import os
import warnings
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import entry_points

import torch

from modelzoo.platforms.base import Platform
from modelzoo.platforms.builtin import BUILTIN_PLATFORMS
from modelzoo.platforms.switches import Switched, switches

ENTRY_POINT_GROUP = "modelzoo.platforms"


class _UnknownDevicePlatform(Platform):
    """Serves devices that no platform claims, such as `meta` and `mps`, with the reference path."""

    name = "generic"
    device_type = "unknown"
    asynchronous = False

    def free_memory(self, device: torch.device) -> int:
        raise ValueError(f"The free memory of a {device.type} device is unknown: pass kv_cache_tokens to the Engine.")

    def describe(self, device: torch.device) -> dict[str, str]:
        return {}

    def release_memory(self) -> None:
        """There is no allocator to ask."""


_GENERIC = _UnknownDevicePlatform()
_by_device_type: dict[str, Platform] = {}


@cache
def known_platforms() -> dict[str, Platform]:
    """Every platform by name, present or not, in order of preference: plug-ins come before the built-ins."""
    platforms: dict[str, Platform] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            plugin = entry.load()()
        except Exception as error:  # Someone else's broken package must not take the other platforms with it.
            warnings.warn(f"The platform plug-in {entry.value} failed to load: {error!r}", stacklevel=2)
        else:
            platforms[plugin.name] = plugin
    for builtin in BUILTIN_PLATFORMS:
        platforms.setdefault(builtin.name, builtin())
    return platforms


def available_platforms() -> dict[str, Platform]:
    """The platform that serves each device type of this machine, best first."""
    if not _by_device_type:
        requested = os.environ.get("MODELZOO_PLATFORM") or "native"
        candidates = [] if requested == "native" else [_named(requested)]
        candidates += [platform for platform in known_platforms().values() if _is_present(platform)]
        found: dict[str, Platform] = {}
        for platform in candidates:
            found.setdefault(platform.device_type, platform)
        _by_device_type.update(found)
    return _by_device_type


def platform_for(device: torch.device) -> Platform:
    """The platform that serves tensors on `device`."""
    forced = switches.platform
    if forced is not None and forced.device_type == device.type:
        return forced
    return (_by_device_type or available_platforms()).get(device.type, _GENERIC)


def current_platform() -> Platform:
    """The platform of the default device: the one asked for, or else the best one present."""
    return switches.platform or next(iter(available_platforms().values()))


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """`device`, or the best one present. A device that this machine lacks is an error that says what it needs."""
    if device is None:
        return torch.device(current_platform().device_type)
    kind, colon, index = str(device).partition(":")
    known = known_platforms()
    claimants = [platform for platform in known.values() if platform.device_type == kind]
    if not claimants and kind in known:  # Such as "hip", whose tensors are on "cuda".
        device = _named(kind).device_type + colon + index
    elif claimants and kind not in available_platforms():
        _by_device_type[kind] = _first_present(claimants, f"The device '{device}'")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"'{device}' is not a device: {error}") from None


def use_platform(platform: str | Platform) -> AbstractContextManager[None]:
    """Within the block, serve the platform's device type with it. `"native"` forces the reference path everywhere."""
    if platform == "native":
        return Switched(native=True)
    return Switched(native=False, platform=_named(platform) if isinstance(platform, str) else platform)


def _named(name: str) -> Platform:
    platform = known_platforms().get(name)
    if platform is None:
        raise ValueError(f"Unknown platform '{name}'. Choose from: native, {', '.join(known_platforms())}.")
    return _first_present([platform], f"The platform '{name}'")


def _first_present(platforms: list[Platform], label: str) -> Platform:
    """One of them has been asked for, so their vendors' libraries may be loaded."""
    failures = ""
    for platform in platforms:
        try:
            platform.load()
            if platform.is_available():
                return platform
        except Exception as error:  # A vendor's library can fail in any way.
            failures += f" Loading it gave {error!r}."
    needs = ", or ".join(platform.requirement for platform in platforms)
    raise ValueError(f"{label} is not available: it needs {needs}.{failures}")


def _is_present(platform: Platform) -> bool:
    try:
        return platform.is_available()
    except Exception as error:  # A broken driver must not take the other platforms with it.
        warnings.warn(f"The {platform.name} platform could not look for its device: {error!r}", stacklevel=2)
        return False
