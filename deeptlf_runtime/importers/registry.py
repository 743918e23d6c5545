"""What each library's file says that it reads."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from ..ensemble import Ensemble
from .common import Options
from .probing import Reference

ModelReader = Callable[[Any, Options], tuple[Ensemble, Reference]]
FileReader = Callable[[Any, Options], Ensemble]
Reader = TypeVar("Reader", bound=Callable[..., Any])

MODELS: dict[str, ModelReader] = {}
FILES: dict[re.Pattern[bytes], FileReader] = {}
DOCUMENTS: dict[str, FileReader] = {}


def reads_models(*names: str) -> Callable[[Reader], Reader]:
    """Fitted instances of the classes named as "package.Class", which need not be installed."""
    return _entered(MODELS, *names)


def reads_files(start: bytes) -> Callable[[Reader], Reader]:
    """The bytes of each file whose start matches this regular expression."""
    return _entered(FILES, re.compile(start))


def reads_json(key: str) -> Callable[[Reader], Reader]:
    """The content of each JSON file that has this key at its top."""
    return _entered(DOCUMENTS, key)


def _entered(table: dict[Any, Any], *keys: Any) -> Callable[[Reader], Reader]:
    def enter(reader: Reader) -> Reader:
        table.update(dict.fromkeys(keys, reader))
        return reader

    return enter
