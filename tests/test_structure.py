"""The directions of imports, and what importing costs."""

import ast
import importlib.util

import pytest

from support.commands import command, python
from support.shared import REPOSITORY

MAY_IMPORT = {folder: {"common", "schema", folder} for folder in ("schema", "converters", "readers")}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    imported = set()
    for path in (REPOSITORY / folder).rglob("*.py"):
        package = ".".join(["epireel", *path.parent.relative_to(REPOSITORY).parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imported |= {f"{base}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    assert {name.split(".")[1] for name in imported if name.startswith("epireel.")} == MAY_IMPORT[folder]


def test_heavy_imports_wait_until_they_are_needed(store_path):
    loaded = "import sys; print(*sorted({'av', 'cv2', 'h5py', 'numpy', 'torch', 'zarr', 'fsspec'} & set(sys.modules)))"
    assert python(f"import epireel, epireel.cli; {loaded}").split() == []
    assert python(f"import epireel, sys; len(epireel.open(sys.argv[1]).windows(4)); {loaded}", store_path).split() == [
        "numpy"
    ]


@pytest.mark.parametrize(
    "name", ["", "convert", "export", "info", "label", "replay", "report", "sample", "serve", "verify"]
)
def test_help_has_examples(name):
    assert f"  epireel {name}" in command(*name.split(), "--help").partition("Example")[2]


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("ray", "epireel.convert('.', 'x', executor='ray')", "ray"),
        ("s3fs", "epireel.open('s3://bucket/store')", "s3"),
        ("gcsfs", "epireel.open('gs://bucket/store')", "gcs"),
        ("polars", "epireel.open(sys.argv[1]).to_polars()", "notebook"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(store_path, module, call, extra):
    code = f"import sys, epireel; sys.modules[{module!r}] = None\n"
    code += f"try: {call}\nexcept epireel.EpireelError as error: print(error)"
    assert f'pip install {module}  (in a checkout: pip install ".[{extra}]")' in python(code, store_path)
