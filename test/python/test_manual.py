"""What the manual says of the package."""

import ast
import re
from pathlib import Path

import wigwag

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def test_it_names_all_that_is_public_and_nothing_else() -> None:
    qualified = set(re.findall(r"(?<![\w/.])wigwag\.([A-Za-z_]\w+)", MANUAL))
    assert qualified <= {*wigwag.__all__, "jax"}  # `import *` must not hide JAX itself
    assert [name for name in wigwag.__all__ if not re.search(rf"[`.]{name}\b", MANUAL)] == []


def test_its_python_blocks_parse() -> None:
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL, re.M | re.S)
    assert blocks and all(ast.parse(block).body for block in blocks)
