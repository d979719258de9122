"""What the source imports."""

import graphlib
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def test_no_module_imports_itself_by_any_path():
    """import-linter forbids cycles between siblings. One can also run between a package and its modules."""
    graph = grimp.build_graph("treadle", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_libraries_that_are_imported_are_those_that_are_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [entries for extra, entries in project["optional-dependencies"].items() if extra != "dev"]
    entries = chain(project["dependencies"], *extras)
    declared = {canonicalize_name(Requirement(entry).name) for entry in entries}
    graph = grimp.build_graph(
        "treadle", cache_dir=None, include_external_packages=True, exclude_type_checking_imports=True
    )
    # Only pytest loads the plugin, and the other two come with the library that they are named for.
    given = {"pytest": ["treadle"], "psycopg_pool": ["psycopg"], "pydantic_monty": ["pydantic-monty"]}
    packages = packages_distributions() | given | {"treadle": ["treadle"]}
    imported = {module.partition(".")[0] for module in graph.modules} - sys.stdlib_module_names
    sources = {name: set(map(canonicalize_name, packages.get(name, [name]))) for name in imported}
    assert [name for name in sources if not sources[name] & declared] == []
    assert declared.difference(*sources.values()) == {"tzdata"}  # `zoneinfo` loads it
