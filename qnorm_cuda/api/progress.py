"""Progress bars that suit a terminal, a notebook and a log."""

import sys
from typing import Any

LOG_INTERVAL = 30  # seconds between updates where each one stays, as in a file


def progress_bar(*steps: Any, **options: Any) -> Any:
    """Takes tqdm's arguments."""
    from tqdm.auto import tqdm

    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        options |= {"mininterval": LOG_INTERVAL, "maxinterval": LOG_INTERVAL}
    return tqdm(*steps, **options)
