"""torch is not pinned, so none of its private modules may be needed to import the package."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "qnorm_cuda"
PRIVATE_IMPORT = re.compile(r"^\s*(from|import) torch[\w.]*(\._|\s+import _)", re.MULTILINE)


def test_no_private_module_of_torch_is_imported():
    files = sorted(PACKAGE.rglob("*.py"))
    assert files
    assert [str(path) for path in files if PRIVATE_IMPORT.search(path.read_text())] == []
