"""The package's public names and flags as JSON, in the form of `fixtures/released_api.json`."""

import contextlib
import inspect
import io
import re

import tfdist_rnn
from tfdist_rnn.__main__ import main

VERBS = ("train", "launch", "predict", "restore", "doctor")


def parameters(function):
    """`[name, kind, default]` of each. The default is None where there is none, and otherwise its `repr`."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe_names():
    """The parameters of each function and method, the bases of each class, and None for any other member."""
    found = {}
    for name in tfdist_rnn.__all__:
        value = getattr(tfdist_rnn, name)
        if not inspect.isclass(value):
            found[name] = parameters(value) if inspect.isfunction(value) else None
            continue
        ours = [base for base in value.__mro__ if base.__module__.startswith("tfdist_rnn")]
        bases = [base.__name__ for base in value.__mro__[1:] if base not in ours or base.__name__ in tfdist_rnn.__all__]
        found[name] = {"bases": [base for base in bases if base in (*_PROMISED_BASES, *tfdist_rnn.__all__)]}
        for member in {member for base in ours for member in vars(base)}:
            if not member.startswith("_") or member in _SPECIAL_METHODS:
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = parameters(attribute) if inspect.isfunction(attribute) else None
    return found


_PROMISED_BASES = ("Exception", "ValueError", "SystemExit", "Layer", "Callback")
_SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__", "__iter__", "__len__")


def describe_commands():
    """Each flag as `--help` shows it: whether it is a switch, its choices and its default."""
    found = {}
    for verb in VERBS:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([verb, "--help"])
        for switch, name, text in re.findall(r"^  --(\[no\])?(\w+)(.*(?:\n {25}.*)*)", output.getvalue(), re.MULTILINE):
            text = " ".join(text.split())
            choices, default = re.match(r"<(.*?)>", text), re.search(r"\(default: (.*)\)$", text)
            found[f"{verb} --{name}"] = {
                "switch": bool(switch),
                "choices": choices[1].split("|") if choices else [],
                "default": default and default[1],
            }
    return found
