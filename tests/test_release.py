"""The names, arguments, flags and files of each release keep working.

``tests/stored/VERSION`` holds what that release wrote. Run as a script, this file prints the
``interface.txt`` of the mfgnn that it imports. It uses public names only, so modules may move.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import typing
from abc import ABC, abstractmethod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import xarray

import mfgnn as mf

STORED = Path(__file__).with_name("stored")
FIRST = STORED / "0.1.0"
OPERATORS = ("__call__", "__getitem__", "__iter__", "__len__")
JAX_PROTOCOL = ("tree_flatten", "tree_unflatten")


# The interface, as a dict from each name to its description.


class Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def as_source(default):
    """A default as a Python expression. A dataclass lists its fields, whatever its repr shows."""
    if dataclasses.is_dataclass(default):
        names = [field.name for field in dataclasses.fields(default) if is_public(field.name)]
        fields = ", ".join(f"{name}={as_source(getattr(default, name))}" for name in names)
        return f"{type(default).__name__}({fields})"
    if inspect.isfunction(default):
        return default.__name__
    return repr(default).replace("<factory>", "...")


def arguments(function, *, skip=0):
    """The signature without annotations and private arguments. An unstated default is ``...``."""
    kept = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if typing.get_origin(each.annotation) is typing.Unpack:
            options = typing.get_args(each.annotation)[0].__annotations__
            kept += [
                inspect.Parameter(name, each.KEYWORD_ONLY, default=Source("..."))
                for name in options
            ]
        elif is_public(each.name):
            default = each.empty if each.default is each.empty else Source(as_source(each.default))
            kept.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(kept))


def is_public(name):
    return name in OPERATORS or not (name.startswith("_") or name in JAX_PROTOCOL)


def is_own(kind):
    return inspect.isclass(kind) and kind.__module__.split(".")[0] in (
        "mfgnn",
        __name__.split(".")[0],
    )


def constructor(kind):
    """Its arguments, or nothing if only the library can build it."""
    if not inspect.isfunction(kind.__init__):
        return arguments(kind.__new__, skip=1) if issubclass(kind, tuple) else "()"
    parameters = inspect.signature(kind.__init__).parameters.values()
    if any(each.default is each.empty and not is_public(each.name) for each in parameters):
        return ""
    return arguments(kind.__init__, skip=1)


def members(path, kind, instances=()):
    """Fields, properties and instance attributes are all attributes: one may replace another."""
    names = {name for each in instances if type(each) is kind for name in vars(each)}
    for base in filter(is_own, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
    found = {}
    for name in sorted(filter(is_public, names)):
        member = inspect.getattr_static(kind, name, None)
        abstract = "abstract " * (name in getattr(kind, "__abstractmethods__", ()))
        if isinstance(member, classmethod | staticmethod):
            description = f"class method{arguments(getattr(kind, name))}"
        elif inspect.isfunction(member) and name not in getattr(kind, "__dataclass_fields__", ()):
            description = f"method{arguments(member, skip=1)}"
        else:
            description = "attribute"
        found[f"{path}.{name}"] = abstract + description
    if issubclass(kind, tuple):
        found[f"{path} unpacks to"] = ", ".join(kind._fields)
    return found


def exports(path, module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if hasattr(value, "__all__"):
            yield from exports(f"{path}.{name}", value)
        else:
            yield f"{path}.{name}", value


def python_interface(module, instances=()):
    public = dict(exports("mf", module))
    paths = {value: path for path, value in public.items() if inspect.isclass(value)}
    found = {}
    for path, value in public.items():
        if inspect.isclass(value):
            found[path] = f"class{constructor(value)}"
            bases = [paths[base] for base in value.__mro__[1:] if base in paths]
            bases += [
                b.__name__ for b in value.__bases__ if not is_own(b) and b not in (object, ABC)
            ]
            found |= {f"{path} is a {base}": "base class" for base in bases}
            found |= members(path, value, instances)
        elif callable(value):
            found[path] = f"function{arguments(value)}"
            returned = inspect.signature(value).return_annotation
            if is_own(returned) and returned not in paths:
                found |= members(f"{path}()", returned)
        else:
            found[path] = "attribute"
    return found


def help_text(*words):
    """What ``mfgnn ... --help`` prints, without its frames."""
    with (
        mock.patch("sys.argv", ["mfgnn", *words, "--help"]),
        mock.patch.dict("os.environ", COLUMNS="1000", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("mfgnn")
    return re.sub(r"(?m)^[│| ] ", "", output.getvalue())


def flags(command, text):
    """The flags in a command's help. Positional arguments are numbered."""
    found, position = {}, 0
    entry = r"(?ms)^(--[\w-]+|\[?[A-Z]{3,}\b\]?)( [^ \n])?.*?\((default: [^\n]*?|required)\)[ │|]*$"
    for name, value, default in re.findall(entry, text):
        if not name.startswith("--"):
            position += 1
            name, value = f"argument {position}", " "
        kind = "value" if value else "switch"
        found[f"mfgnn {command} {name}"] = f"{kind}, {default.replace(':', '', 1).strip()}"
    return found


def command_interface():
    found = {}
    for command in re.search(r"\{([\w,-]+)\}", help_text())[1].split(","):
        found |= {f"mfgnn {command}": "command", **flags(command, help_text(command))}
    return found


def interface():
    data = mf.GraphDataset.from_arrays(adjacency=[[[0]]] * 2, features=[[1.0]] * 2, labels=[-1, 1])
    problem = mf.Problem(data, mf.GCN(), 1.0)
    cloud = problem.cloud(np.ones((2, 2), np.float32))
    return python_interface(mf, [problem, cloud, mf.CloudModule(cloud)]) | command_interface()


# What counts as a break.


def parameters(description):
    """The kind or position of each argument, and its default as a syntax tree."""
    tree = ast.parse(f"def f{description[description.index('(') :]}: ...").body[0].args
    ordered = [*tree.posonlyargs, *tree.args]
    defaults = [None] * (len(ordered) - len(tree.defaults)) + tree.defaults
    found = {
        each.arg: (f"{'only ' * (each in tree.posonlyargs)}at position {index + 1}", default)
        for index, (each, default) in enumerate(zip(ordered, defaults, strict=True))
    }
    for each, default in zip(tree.kwonlyargs, tree.kw_defaults, strict=True):
        found[each.arg] = "keyword-only", default
    for stars, each in (("*", tree.vararg), ("**", tree.kwarg)):
        if each:
            found[stars] = "variadic", ast.Constant(...)
    return found


def same_default(old, new):
    """A dataclass may have gained fields."""
    if isinstance(old, ast.Call) and isinstance(new, ast.Call) and not old.args:
        fields = {each.arg: each.value for each in new.keywords}
        return same_default(old.func, new.func) and all(
            same_default(each.value, fields.get(each.arg)) for each in old.keywords
        )
    return new is not None and ast.unparse(old) in ("...", ast.unparse(new))


def argument_breaks(old, new):
    before, now = parameters(old), parameters(new)
    for name, (kind, default) in before.items():
        if name not in now:
            yield f"lost the argument {name}"
        elif now[name][0] != kind:
            yield f"had {name} {kind}"
        elif default is not None and not same_default(default, now[name][1]):
            yield f"had the default {name}={ast.unparse(default)}"
    for name in now.keys() - before.keys():
        # A user's implementation of an abstract method does not take a new argument.
        if now[name][1] is None or old.startswith("abstract"):
            yield f"needs the new argument {name}"


def breaks(released, current):
    """Every way in which code that was written for the release could now fail."""
    found = []
    for name, old in released.items():
        new = current.get(name)
        if new is None:
            found.append(f"{name} is gone")
            continue
        old_kind, new_kind = old.partition("(")[0], new.partition("(")[0]
        if new_kind not in (old_kind, old_kind.removeprefix("abstract ")):
            found.append(f"{name} was {old_kind} and is now {new_kind}")
        elif "(" in old:
            new = new if "(" in new else f"{new}()"
            found += [f"{name} {how}" for how in argument_breaks(old, new)]
    for name, new in current.items():
        owner = re.sub(r"\.\w+$| (--\S+|argument \d+)$", "", name)
        if name not in released and owner in released and re.search("^abstract|required$", new):
            found.append(f"{name} is new and required")
    return found


@pytest.fixture(scope="module")
def current():
    return interface()


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/interface.txt")), ids=lambda p: p.parent.name
)
def test_the_interface_of_each_release_still_works(current, path):
    lines = path.read_text(encoding="utf-8").splitlines()
    assert breaks(dict(line.split(": ", 1) for line in lines), current) == []


RELEASED = """
@dataclass(frozen=True)
class Gaussian:
    std: float = 1.0
class Fit(NamedTuple):
    measure: int
    converged: bool
class Learner(ABC):
    @abstractmethod
    def fit(self, problem): ...
    def prepare(self, problem, quickly=False): ...
    @property
    def name(self): ...
class Exact(Learner):
    def fit(self, problem): ...
def solve(problem, alpha, *, prior=Gaussian(), steps=10): ...
"""


def interface_of(source):
    tools = {"dataclass": dataclasses.dataclass, "NamedTuple": typing.NamedTuple}
    tools |= {"ABC": ABC, "abstractmethod": abstractmethod, "__name__": __name__}
    exec(source, names := dict(tools))
    public = names.keys() - {*tools, "__builtins__"}
    return python_interface(SimpleNamespace(__all__=public, **names))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps=10", "steps=10, mesh=None", None),
        ("std: float = 1.0", "std: float = 1.0\n    mean: float = 0.0", None),
        ("problem, alpha,", "problem, alpha=1,", None),
        ("def solve", "def path(): ...\ndef solve", None),
        ("@property\n    def name(self): ...", "name = ''", None),
        ("def solve", "def solve_gibbs", "mf.solve is gone"),
        ("def name", "def title", "mf.Learner.name is gone"),
        ("    @property\n", "", "mf.Learner.name was attribute and is now method"),
        ("steps=10", "num_steps=10", "mf.solve lost the argument steps"),
        ("problem, alpha,", "alpha, problem,", "mf.solve had alpha at position 2"),
        ("problem, alpha, *,", "problem, *, alpha,", "mf.solve had alpha at position 2"),
        ("problem, alpha,", "problem, /, alpha,", "mf.solve had problem at position 1"),
        ("steps=10", "steps=20", "mf.solve had the default steps=10"),
        ("steps=10", "steps", "mf.solve had the default steps=10"),
        ("Gaussian(),", "Gaussian(2.0),", "mf.solve had the default prior=Gaussian(std=1.0)"),
        ("steps=10", "steps=10, key", "mf.solve needs the new argument key"),
        ("quickly=False", "quickly=True", "mf.Exact.prepare had the default quickly=False"),
        ("std: float", "mean: float = 0.0\n    std: float", "mf.Gaussian had std at position 1"),
        ("bool", "bool\n    error: float = 0.0", "mf.Fit unpacks to was measure, converged and"),
        ("class Exact(Learner)", "class Exact", "mf.Exact is a mf.Learner is gone"),
        ("fit(self, problem)", "fit(self, problem, key=0)", "fit needs the new argument key"),
        ("    def prepare", "    @abstractmethod\n    def prepare", "is now abstract method"),
        (
            "    def prepare",
            "    @abstractmethod\n    def tune(self): ...\n    def prepare",
            "mf.Learner.tune is new and required",
        ),
    ],
)
def test_the_guard_passes_additions_and_fails_breaks(old, new, message):
    assert old in RELEASED
    found = breaks(interface_of(RELEASED), interface_of(RELEASED.replace(old, new)))
    assert message in "\n".join(found) if message else found == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--seed INT", "--replicas INT  How many. (default: 1)\n--seed INT", None),
        ("--seed INT", "--key INT", "mfgnn run --seed is gone"),
        ("(default: 100.0)", "(default: 10.0)", "--alpha was value, default 100.0 and"),
        ("(default: learnable)", "(required)", "argument 1 was value, default learnable and"),
        ("--quiet ", "--quiet INT ", "--quiet was switch"),
        ("--seed INT", "--task STR  Which. (required)\n--seed INT", "--task is new and required"),
    ],
)
def test_the_guard_sees_changes_of_flags(old, new, message):
    text, command = help_text("run"), {"mfgnn run": "command"}
    assert old in text
    found = breaks(command | flags("run", text), command | flags("run", text.replace(old, new)))
    assert message in "\n".join(found) if message else found == []


# Stored files.


def measure(key, a, name):
    """The function of the stored sweep."""
    return {
        "noise": jax.random.uniform(key),
        "gap": mf.Estimate(a, 0.5),
        "text": name.upper(),
        "trace": ("step", a * np.arange(3)),
    }


AXES = {"a": np.arange(0.1, 0.45, 0.1), "name": ["x", "é"]}


def sweep_settings():
    return {"steps": 5, "model": repr(mf.GCN()), "prior": dataclasses.asdict(mf.Gaussian())}


def test_a_partly_finished_sweep_opens_and_resumes(tmp_path):
    folder = shutil.copytree(FIRST / "sweep", tmp_path / "sweep")
    before = mf.open_sweep(folder)
    status = [["done", "done"], ["done", "failed"], ["done", "done"], ["missing", "missing"]]
    assert before["cell_status"].values.tolist() == status
    assert before["cell_failure"].values[1, 1] == "MemoryError: too large"
    assert before["trace"].sel(a=0.3, name="é").values == pytest.approx([0, 0.3, 0.6])
    # results.nc is from a call with the first value alone.
    xarray.testing.assert_equal(xarray.load_dataset(folder / "results.nc"), before.isel(a=[0]))

    calls = []

    def spy(key, a, name):
        calls.append((a, name))
        return measure(key, a, name)

    options = {"settings": sweep_settings(), "retry_failed": True, "progress": False}
    resumed = mf.sweep(spy, AXES, out=folder, **options)
    assert calls == [(0.2, "é"), (0.4, "x"), (0.4, "é")]
    xarray.testing.assert_allclose(
        resumed, mf.sweep(measure, AXES, out=tmp_path / "new", **options)
    )


def run_command(*words, folder):
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-m", "mfgnn", *words], cwd=folder, env=environment, check=True)


@pytest.mark.slow
def test_a_folder_of_reproduce_resumes_without_training(tmp_path):
    folder = shutil.copytree(FIRST / "reproduce", tmp_path / "reproduce")
    cells = {path: path.read_bytes() for path in (folder / "cells").iterdir()}
    words = "reproduce --quick --models GCN --widths 4 --seeds 2 --quiet --out reproduce"
    run_command(*words.split(), folder=tmp_path)
    assert {path: path.read_bytes() for path in (folder / "cells").iterdir()} == cells
    stored = xarray.load_dataset(FIRST / "reproduce" / "results.nc")
    xarray.testing.assert_equal(mf.open_sweep(folder), stored)
    assert len((folder / "tables" / "fits.csv").read_bytes().splitlines()) == 3


def stored_summary(command):
    return json.loads((FIRST / command / "summary.json").read_bytes())


def as_flag(setting):
    return f"--{setting.replace('_', '-')}"


def key_paths(summary, prefix=""):
    for name, value in summary.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from key_paths(value, f"{prefix}{name}/")


@pytest.mark.parametrize("command", ["run", "gibbs", "gap"])
def test_the_settings_of_a_stored_summary_are_still_flags(current, command):
    settings = stored_summary(command)["settings"].keys() - {"data"}
    assert {f"mfgnn {command} {as_flag(name)}" for name in settings} <= current.keys()


@pytest.mark.parametrize(
    "command", ["run", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gibbs", "gap"))]
)
def test_the_settings_of_a_stored_summary_give_a_summary_with_all_its_keys(tmp_path, command):
    stored = stored_summary(command)
    words = [command, stored["settings"]["data"]]
    for name, value in stored["settings"].items():
        if name != "data" and value is not False:
            words += [as_flag(name)] if value is True else [as_flag(name), str(value)]
    run_command(*words, folder=tmp_path)
    summary = json.loads((tmp_path / stored["settings"]["out"] / "summary.json").read_bytes())
    assert set(key_paths(stored)) - set(key_paths(summary)) == set()
    assert stored["settings"].items() <= summary["settings"].items()
    assert stored["data"].items() <= summary["data"].items()


def test_stored_benchmarks_are_tabulated_and_drawn_without_measuring(tmp_path, monkeypatch):
    import run as benchmarks

    path = Path(shutil.copy(FIRST / "benchmarks" / "results.json", tmp_path))
    stored = json.loads(path.read_bytes())
    monkeypatch.setattr(benchmarks, "in_new_process", lambda _: stored["hardware"])
    monkeypatch.setattr(benchmarks, "library_versions", lambda: stored["versions"])
    sections = tuple(stored["sections"])
    benchmarks.main(benchmarks.Options(data="learnable", only=sections, quick=True, out=tmp_path))
    assert json.loads(path.read_bytes()) == stored
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    rows = [row for section in stored["sections"].values() for row in section]
    assert len(re.findall(r"(?m)^\|", text)) == len(rows) + 2 * len(sections)
    assert (tmp_path / "figure.png").exists()


if __name__ == "__main__":
    for name, description in interface().items():
        print(f"{name}: {description}")
