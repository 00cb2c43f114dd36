"""Carries a callback's state back from the processes of `ddp_spawn`, which Lightning does not."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch


class Mailbox:
    """A file that a worker may write once, for the process that made the mailbox to collect."""

    def __init__(self, address: tuple[Path, int] | None = None) -> None:
        if address is None:
            address = Path(tempfile.gettempdir(), f"normnets-{uuid.uuid4().hex}.pt"), os.getpid()
            weakref.finalize(self, _clean_up, *address)
        self._path, self._owner = address

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's copy keeps the address. Any other copy gets one of its own.
        return Mailbox, ((self._path, self._owner),) if get_spawning_popen() else ()

    def send(self, state: Callable[[], dict[str, Any]], is_sender: bool) -> None:
        """Every worker calls it, as gathering a sharded state takes them all."""
        if os.getpid() != self._owner and (found := state()) and is_sender:
            torch.save(found, self._path)

    def collect(self) -> dict[str, Any] | None:
        if os.getpid() != self._owner or not self._path.exists():
            return None
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        self._path.unlink()
        return state


def _clean_up(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
