"""Opening the GPUs of one engine."""

import inspect
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device


def open_device(ordinal: int, *, is_alone: bool) -> "Device":
    from headrace.backends.cuda.runtime.driver import Device

    return Device(ordinal) if is_alone else cast(Device, SelfBinding(Device(ordinal)))


class SelfBinding:
    """A device that binds itself before every call, since the thread also drives other GPUs."""

    def __init__(self, device: "Device") -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        member, bind = getattr(self._device, name), self._device.bind
        if not inspect.ismethod(member):
            return member

        def call(*arguments: Any, **options: Any) -> Any:
            bind()
            return member(*arguments, **options)

        setattr(self, name, call)
        return call
