"""JSON files by which jobs tell the harness how far they got."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def write(path: Path, report: dict[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(report))
    draft.replace(path)


def read(path: Path) -> dict[str, Any]:
    """Empty if nothing has been written."""
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return {}
