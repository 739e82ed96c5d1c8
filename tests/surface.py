"""Describes Stoker's public surface twice: as docs/api.md for users, and as tests/surface.txt, which pins it.

`python tests/surface.py` brings both up to date, but refuses a change that would break a user's program. With a folder
as its argument, it only writes both there, as the code has them now.
"""

import enum
import importlib
import inspect
import itertools
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from typer.main import get_command

import stoker
from stoker import cli

ROOT = Path(__file__).parents[1]
PIN, REFERENCE = ROOT / "tests/surface.txt", ROOT / "docs/api.md"

INTRODUCTION = """\
# API reference

What this page lists is public. A later release changes its names, arguments and defaults only where users gain, and
then the [changelog](../CHANGELOG.md) gives the upgrade step. What one release has
[stored](stored-formats.md) opens in all that follow, and a seed gives the same order.

All else may change, with or without an underscore: other modules and attributes, constructors that are not shown, the
base classes of anything but an error, and the wording of messages, of `explain()` and of what the command prints.

`python tests/surface.py` makes this page from the docstrings."""

MODULES = [
    "stoker",
    "stoker.transforms",
    "stoker.cluster",
    "stoker.models",
    "stoker.testing",
    "stoker.interop.lightning",
]
# Classes that users are handed, and do not import.
RESULTS = {
    "diagnose.findings": ["Stage", "Advice", "Line", "Frame", "Gpu"],
    "diagnose.watch": ["Watched"],
    "readers.images": ["LabelledImages"],
    "models.comparison": ["Figures", "OutputError"],
}
VARIABLES = {
    "STOKER_CACHE_DIR": "The folder for indexes, in place of the user's cache folder.",
    "STOKER_RAY_WAIT_SECONDS": "How long a pass waits for a free CPU on a Ray cluster. The default is 60.",
}
_NOT_BUILT_BY_USERS = {"Dataset", "Loader", "Report", "Skipped", "ShrinkReport"}
# What only the engine, the report's page or Lightning asks of an object.
_PRIVATE = re.compile(
    r"Predict\.(step|fingerprinted)|LoaderState\.on_\w+|ShrinkReport\.asked_to_prune|Report\.timeline|Stage\.stacks"
)
_PROTOCOLS = ("__call__", "__iter__", "__len__", "__getitem__", "__enter__", "__array__", "__fspath__")


class Entry(NamedTuple):
    name: str
    doc: str = ""
    call: str = ""  # its parameters, in brackets
    facts: tuple[str, ...] = ()  # what the pin says after its name
    members: tuple["Entry", ...] = ()


class Section(NamedTuple):
    doc: str
    entries: list[Entry]
    prefix: str = ""  # of the names in the pin


def _doc(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def _callable(name, doc, function):
    """Without types, whose text differs between versions of Python."""
    listed = inspect.signature(function).parameters.values()
    parameters = [each.replace(annotation=each.empty) for each in listed if each.name != "self"]
    facts = []
    for place, each in enumerate(parameters, 1):
        start = {each.KEYWORD_ONLY: "", each.VAR_KEYWORD: "", each.POSITIONAL_ONLY: f"{place}, unnamed: "}
        facts.append(f"({start.get(each.kind, f'{place}: ')}{each})")
    return Entry(name, doc, str(inspect.Signature(parameters)), tuple(facts))


def _members(kind):
    found = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("stoker.") or (base is stoker.Dataset and kind is not base):
            continue
        comments = dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", inspect.getsource(base)))
        found |= {name: Entry(name, comments.get(name, "")) for name in inspect.get_annotations(base)}
        for name, member in vars(base).items():
            if isinstance(member, property):
                found[name] = Entry(name, _doc(member))
            elif isinstance(member, types.FunctionType | classmethod | staticmethod):
                found[name] = _callable(name, _doc(member), getattr(kind, name))
    if kind.__module__.startswith("stoker.transforms."):  # All else is their contract with the engine.
        return (found["__call__"],)
    public = (name for name in found if not name.startswith("_") or name in _PROTOCOLS)
    return tuple(found[name] for name in public if not _PRIVATE.fullmatch(f"{kind.__name__}.{name}"))


def entry_of(name, thing, *, built=True):
    if not isinstance(thing, type):
        return _callable(name, _doc(thing), thing)
    if issubclass(thing, Exception):
        bases = [base.__name__ for base in thing.__bases__]
        entry = Entry(name, _doc(thing), f"({', '.join(bases)})", tuple(f" derives from {base}" for base in bases))
    elif built and name not in _NOT_BUILT_BY_USERS:
        entry = _callable(name, _doc(thing), thing)
    else:
        entry = Entry(name, _doc(thing))
    return entry._replace(members=_members(thing))


def _command(name, command):
    """Its arguments and options are pinned as a function's parameters are."""
    members, facts, places = [], [], itertools.count(1)
    for each in command.params:
        if each.param_type_name == "argument":
            spellings, shown = [f"{next(places)}{'...' * (each.nargs != 1)}"], each.name.upper()
        else:
            spellings = [option + " VALUE" * (not each.is_flag) for option in each.opts]
            shown = ", ".join(each.opts) + " VALUE" * (not each.is_flag)
        default = getattr(each.default, "value", each.default)
        choices = [choice.value for choice in type(each.default)] if isinstance(each.default, enum.Enum) else []
        facts += [f"({spelling}{f'={default}' * (not each.required)})" for spelling in spellings]
        facts += [f" takes {each.opts[0]} {choice}" for choice in choices]
        notes = [each.help, f"One of {', '.join(choices)}." * bool(choices), "Required." * each.required]
        notes.append("" if default is None or default is False else f"Default: {default}.")
        members.append(Entry(shown + "..." * (each.nargs != 1), " ".join(filter(None, notes))))
    return Entry(name, inspect.cleandoc(command.help), "", tuple(facts), tuple(members))


def _in_order(module):
    """Functions, then classes, then errors."""
    things = {name: getattr(module, name) for name in [*module.__all__, *["range", "zip"] * (module is stoker)]}
    names = sorted(things, key=lambda name: (isinstance(things[name], type), name.endswith("Error"), name))
    return [entry_of(name, things[name]) for name in names]


def sections():
    modules = map(importlib.import_module, MODULES)
    found = {module.__name__: Section(_doc(module), _in_order(module), f"{module.__name__}.") for module in modules}
    results = [
        entry_of(name, getattr(importlib.import_module(f"stoker.{module}"), name), built=False)
        for module, names in RESULTS.items()
        for name in names
    ]
    root = get_command(cli.app)
    verbs = [_command(f"stoker {verb}", command) for verb, command in sorted(root.commands.items())]
    return found | {
        "Results": Section("What calls return. Their attributes are public, and their modules are not.", results),
        "The command": Section(root.epilog, [_command("stoker", root), *verbs], "$ "),
        "Environment variables": Section("", list(itertools.starmap(Entry, VARIABLES.items()))),
    }


def facts_of(entry, prefix=""):
    """One on each line, so that they can be compared as sets."""
    name = prefix + entry.name
    members = () if prefix == "$ " else entry.members
    inner = (line for each in members for line in facts_of(each, f"{name}."))
    return [name, *(name + fact for fact in entry.facts), *inner]


def pin(found):
    lines = [line for part in found.values() for entry in part.entries for line in facts_of(entry, part.prefix)]
    return "\n".join(["stoker.__version__", *lines]) + "\n"


def breaks(pinned, now):
    """The changes between two lists of facts that would stop a program which worked."""

    def is_required(fact):
        return fact.endswith(")") and not {"=", "*"} & set(fact)

    def has_become_optional(fact):
        return is_required(fact) and any(other.startswith(f"{fact[:-1]}=") for other in now)

    gone = [f"gone: {fact}" for fact in pinned if fact not in now and not has_become_optional(fact)]
    demanded = (fact for fact in now if fact not in pinned and is_required(fact) and fact.partition("(")[0] in pinned)
    return gone + [f"now required: {fact}" for fact in demanded]


def _prose(doc):
    return [f"```pycon\n{part}\n```" if part.startswith(">>>") else part for part in doc.split("\n\n") if part]


def _described(entry):
    def code(member):
        return f"`{member.name}{member.call}`"

    def item(member):
        return f"- {code(member)}: " + "\n\n".join(_prose(member.doc)).replace("\n", "\n  ").replace("\n  \n", "\n\n")

    # The docstring of their package says how transforms are called.
    members = [each for each in entry.members if (each.name, each.call) != ("__call__", "(element, rng=None)")]
    bare = ", ".join(code(each) for each in members if not each.doc)
    items = "\n".join([*(item(each) for each in members if each.doc), *[f"- {bare}"] * bool(bare)])
    return [f"### {code(entry)}", *_prose(entry.doc), items]


def reference(found):
    links = (f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})" for title in found)
    parts = [INTRODUCTION, " · ".join(links)]
    for title, section in found.items():
        parts += [f"## {title}", *_prose(section.doc), *itertools.chain(*map(_described, section.entries))]
    return "\n\n".join(filter(None, parts)) + "\n"


def main():
    # Only a base class of each is needed, and importing them takes seconds.
    sys.modules["torch"] = mock.Mock(**{"utils.data.IterableDataset": object})
    sys.modules["lightning"] = sys.modules["lightning.pytorch"] = mock.Mock(Callback=object)
    found = sections()
    if bare := [entry.name for section in found.values() for entry in section.entries if not entry.doc]:
        sys.exit(f"These are public, and need a docstring: {', '.join(bare)}.")
    if sys.argv[1:]:
        paths = [Path(sys.argv[1], path.name) for path in (PIN, REFERENCE)]
    elif broken := breaks(PIN.read_text("utf-8").splitlines(), pin(found).splitlines()):
        sys.exit("\n  ".join(["This would break programs, so nothing was written:", *broken]))
    else:
        paths = [PIN, REFERENCE]
    for path, text in zip(paths, (pin(found), reference(found)), strict=True):
        path.write_text(text, "utf-8", newline="\n")


if __name__ == "__main__":
    main()
