"""What is public stays as tests/surface.txt lists it, and docs/api.md describes all of it."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import surface

import stoker

PINNED = surface.PIN.read_text("utf-8").splitlines()
UPDATE = "Run `python tests/surface.py`, and commit what it writes."


@pytest.fixture(scope="module")
def now(tmp_path_factory):
    """From another process, since the script puts stand-ins for frameworks in `sys.modules`."""
    folder = tmp_path_factory.mktemp("surface")
    subprocess.run([sys.executable, surface.__file__, folder], check=True)
    return lambda path: (folder / path.name).read_text("utf-8")


def test_no_change_breaks_a_program(now):
    broken = surface.breaks(PINNED, now(surface.PIN).splitlines())
    assert not broken, "\n  ".join(["What is public is promised for good. Undo these:", *broken])


def test_all_that_is_public_is_pinned(now):
    new = [fact for fact in now(surface.PIN).splitlines() if fact not in PINNED]
    assert not new, "\n  ".join([f"These are new. Make private what should not last for good. {UPDATE}", *new])


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, d=None, *, c=2, e=None, **rest: 0, []),
        (lambda a=0, b=1, *, c=2: 0, []),
        (lambda a, b=1: 0, ["gone: f(c=2)"]),
        (lambda a, b=5, *, c=2: 0, ["gone: f(2: b=1)"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["gone: f(2: b=1)"]),
        (lambda a, *, b=1, c=2: 0, ["gone: f(2: b=1)"]),
        (lambda a, b=1, *, c=2, d: 0, ["now required: f(d)"]),
        (lambda z, b=1, *, c=2: 0, ["gone: f(1: a)", "now required: f(1: z)"]),
    ],
)
def test_an_addition_is_told_from_a_break(changed, expected):
    pinned = surface.facts_of(surface.entry_of("f", lambda a, b=1, *, c=2: 0))
    now = surface.facts_of(surface.entry_of("f", changed)) + surface.facts_of(surface.entry_of("new", lambda a: 0))
    assert surface.breaks(pinned, now) == expected


def test_the_reference_is_up_to_date(now):
    if now(surface.REFERENCE) != surface.REFERENCE.read_text("utf-8"):
        pytest.fail(f"docs/api.md no longer matches the docstrings. {UPDATE}")


@pytest.mark.parametrize("name", ["stoker", "stoker.transforms", "stoker.cluster", "stoker.models"])
def test_a_module_lists_only_what_is_pinned(name):
    pinned = set(re.findall(rf"(?m)^{re.escape(name)}\.(\w+)", surface.PIN.read_text("utf-8")))
    module = importlib.import_module(name)
    assert set(dir(module)) == pinned - {"interop"}
    assert all(hasattr(module, each) for each in dir(module))


def test_every_environment_variable_is_public_or_is_only_for_stokers_own_children():
    sources = (path.read_text("utf-8") for path in Path(stoker.__file__).parent.rglob("*.py"))
    read = {name for source in sources for name in re.findall(r'"(STOKER_\w+)"', source)}
    assert read - {"STOKER_POOLS", "STOKER_SHARE"} == set(surface.VARIABLES)


def test_a_reports_data_has_the_pinned_fields_as_its_keys():
    with stoker.range(4).map(abs).loader() as loader:
        list(loader)
        data = loader.report().to_dict()
    pin = surface.PIN.read_text("utf-8")
    assert (data.pop("format"), data.pop("version")) == ("stoker.report", 1)
    assert set(data) - {"timeline"} == set(re.findall(r"(?m)^stoker\.Report\.(\w+)$", pin)) - {"save", "to_dict"}
    assert set(data["stages"][0]) - {"stacks"} == set(re.findall(r"(?m)^Stage\.(\w+)$", pin))


def test_making_a_dataset_directly_names_the_sources():
    with pytest.raises(stoker.PipelineError, match=r"from a list.*stoker\.from_sequence"):
        stoker.Dataset([1, 2])
