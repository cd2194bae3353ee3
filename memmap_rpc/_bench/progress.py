"""A progress bar on a terminal, and a line for each stage elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


def shown(todo: Sequence[T], stage_of: Callable[[T], str]) -> Iterator[T]:
    console = Console(stderr=True)
    # No thread redraws the bar: it would compete with what is being timed.
    with Progress(console=console, auto_refresh=False, disable=not console.is_terminal) as progress:
        bar, stage = progress.add_task("", total=len(todo)), None
        for done, item in enumerate(todo):
            progress.update(bar, completed=done, description=stage_of(item), refresh=True)
            if stage != (stage := stage_of(item)) and not console.is_terminal:
                console.print(stage)
            yield item
        progress.update(bar, visible=False, refresh=True)
