"""The directions of imports, and what importing costs."""

import ast
import dataclasses
import graphlib
import inspect
import re

import pytest

import epireel
from epireel.converters import api
from epireel.integrations import openpi
from support.commands import python
from support.recordings import karma_episode
from support.released import shown_members
from support.shared import REPOSITORY

FOLDERS = ("schema", "converters", "readers", "epireel")
SOURCES = sorted(path.parent.name for path in (REPOSITORY / "converters").glob("*/source.py"))


def _name_of(path):
    parts = path.relative_to(REPOSITORY).with_suffix("").parts
    return ".".join(parts if parts[0] == "epireel" else ("epireel", *parts))


TEXTS = {_name_of(path): path.read_text() for folder in FOLDERS for path in (REPOSITORY / folder).rglob("*.py")}
TREES = {module: ast.parse(text) for module, text in TEXTS.items()}


HELD_BY_USERS = [f"epireel.readers.{name}" for name in ("store", "episode", "stream", "windows.windows")]


def imported_by(module, lazy=True):
    """Full names, by default of lazy imports and those for type checking too."""
    for node in ast.walk(TREES[module]) if lazy else TREES[module].body:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def _module_of(name):
    candidates = (name, f"{name}.__init__", above := name.rpartition(".")[0], f"{above}.__init__")
    return next((each for each in candidates if each in TREES), None)


# A convenience such as episode.show() imports its tool inside the method. That is the one import that may run upward.
IMPORTS = {
    module: set(filter(None, map(_module_of, imported_by(module, lazy=module not in HELD_BY_USERS))))
    for module in TREES
}


def within(module, *packages):
    return module.startswith(tuple(f"epireel.{package}." for package in packages))


def test_there_is_no_import_circle():
    # A Store makes Windows, so that package can name it for type checking only.
    graph = {
        module: names - {"epireel.readers.store"} if within(module, "readers.windows") else names
        for module, names in IMPORTS.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


@pytest.mark.parametrize(
    ("package", "may_import"),
    [
        ("common", []),
        ("schema", ["common"]),
        ("converters", ["common", "schema"]),
        ("readers", ["common", "schema"]),
        ("converters.formats", ["common", "schema"]),
        ("converters.writing", ["common", "schema", "converters.formats"]),
        *((f"converters.{source}", ["converters.api"]) for source in SOURCES),
    ],
)
def test_imports_run_one_way(package, may_import):
    imported = {name for module, names in IMPORTS.items() if within(module, package) for name in names}
    assert imported and not {name for name in imported if not within(f"{name}.", package, *may_import)}


def test_the_readers_core_imports_neither_training_nor_replay():
    built_on_it = ("readers.training", "readers.replay")
    core = [module for module in TREES if within(module, "readers") and not within(module, *built_on_it)]
    core = set(core) - set(HELD_BY_USERS)
    assert core and not [name for module in core for name in IMPORTS[module] if within(name, *built_on_it)]


def test_built_in_sources_use_only_what_a_plug_in_may():
    names = {
        name
        for module in TREES
        if within(module, *(f"converters.{s}" for s in SOURCES))
        for name in imported_by(module)
    }
    used = {name.rpartition(".")[2] for name in names if name.startswith("epireel.converters.api.")}
    assert used and used <= set(api.__all__)


def test_no_module_reads_anothers_private_names():
    read = []
    for module, tree in TREES.items():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        names = [node.attr for node in attributes if node.attr not in own] + [
            n.rpartition(".")[2] for n in imported_by(module)
        ]
        read += [f"{module}: {name}" for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)]
    assert sorted(read) == ["epireel.common.machine: _exit"]  # that of os


def test_no_code_outside_its_package_names_a_source():
    """Docstrings and the examples under --help may. LeRobot and HDF5 are left out, since they are formats too."""
    naming = set()
    for module, tree in TREES.items():
        prose = {
            node.value for node in ast.walk(tree) if isinstance(node, ast.Expr) or getattr(node, "arg", "") == "epilog"
        }
        words = [
            getattr(node, field, "")
            for node in ast.walk(tree)
            if node not in prose
            for field in ("value", "id", "attr", "name")
        ]
        code = " ".join(word for word in words if isinstance(word, str) and not word.startswith("\b"))
        naming |= {
            module
            for source in set(SOURCES) - {"lerobot", "hdf5"}
            if re.search(rf"(?<![a-z]){source}(?![a-z])", code.lower()) and not within(module, f"converters.{source}")
        }
    assert {module for module in naming if not within(module, "schema.migrations")} == {"epireel.compat"}


def test_only_the_migrations_name_earlier_releases():
    naming = {module for module, text in TEXTS.items() if re.search(r"\b1\.[01]\.0\b", text)}
    assert naming and all(within(module, "schema.migrations") for module in naming)


def test_imports_are_absolute():
    imports = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert imports and not [node.module for node in imports if node.level]


def test_video_has_one_home():
    """Beside it, only the readers of source files use PyAV, and the reference readings, which decode by themselves."""
    users = {module for module in TREES if any(name.partition(".")[0] == "av" for name in imported_by(module))}
    others = {module.removeprefix("epireel.converters.") for module in users if not within(module, "schema.video")}
    assert others == {
        "formats.video_file",
        "formats.reference",
        "lerobot.reference_pictures",
    }


def _public_names():
    for module in (epireel, epireel.compat, api, openpi):
        for name in module.__all__:
            yield name, (value := getattr(module, name))
            if module is epireel and inspect.isclass(value) and not dataclasses.is_dataclass(value):
                yield from (
                    (f"{name}.{key}", member) for key, member in shown_members(value).items() if not key.startswith("_")
                )


def test_every_public_name_has_an_example_and_explains_its_arguments():
    lacking = []
    for name, value in _public_names():
        text = inspect.getdoc(value) or ""
        is_called = inspect.isfunction(value) and not value.__module__.startswith(
            ("epireel.converters.", "epireel.schema.", "epireel.common.")
        )
        arguments = inspect.signature(value).parameters.keys() - {"self"} if is_called else ()
        lacking += [f"{name}: {each}" for each in arguments if not re.search(rf"(?m)^ +{each}( \([\w ]+\))?: ", text)]
        if not re.search(r"\n\n *(try:|class |with |for |[\w.]+(\(|\[|, | = ))", text):
            lacking.append(f"{name}: an example")
    assert not lacking


def test_heavy_imports_wait_until_they_are_needed(store_path):
    loaded = "import sys; print(*sorted({'av', 'cv2', 'h5py', 'numpy', 'torch', 'zarr', 'fsspec'} & set(sys.modules)))"
    assert python(f"import epireel, epireel.cli; {loaded}").split() == []
    assert python(f"import epireel, sys; len(epireel.open(sys.argv[1]).windows(4)); {loaded}", store_path).split() == [
        "numpy"
    ]


def test_converting_a_karma_episode_loads_nothing_that_it_does_not_need(tmp_path):
    karma_episode(tmp_path / "in", seconds=1)
    code = "import atexit, sys; from epireel.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    output = python(code, "convert", tmp_path / "in", "--out", tmp_path / "store")
    libraries = "cv2 fsspec h5py jinja2 loky mcap numcodecs pandas pyarrow.dataset rosbags sqlite3 torch tqdm yaml zarr"
    ours = "checks readers converters.mapping.episode converters.lerobot.dataset converters.ros.describe"
    assert "1 converted" in output and "pyarrow.parquet" in output.split()
    assert not {*libraries.split(), *(f"epireel.{name}" for name in ours.split())}.intersection(output.split())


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
