"""The shape of the package: its public names, the direction of its imports, and what loads TensorFlow."""

import ast
import re

import pytest

import tfdist_rnn
from tests.support.common import ROOT, python

PACKAGE = ROOT / "tfdist_rnn"
# A module may import from its own level and from those after it.
LEVELS = [
    ["__main__"],
    ["train", "launch", "restore", "predict", "doctor"],
    ["cli"],
    ["tasks"],
    ["bank"],
    ["interop"],
    ["training"],
    ["checkpoint"],
    ["state"],
    ["layers"],
    ["kernels"],
    ["data"],
    ["cluster"],
    ["weights"],
    ["_compat"],
    ["runtime", "storage", "log", "errors", "nested", "_keras_registry"],
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, *rest = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if package == "tfdist_rnn" and rest:
                    yield rest[0]


def test_imports_point_down():
    upward = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        upward += [f"{path} imports {part}" for part in imported_parts(path) if LEVEL_OF[part] < LEVEL_OF[own]]
    assert not upward


def test_every_public_name_loads_and_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    for name in tfdist_rnn.__all__:
        assert getattr(tfdist_rnn, name).__doc__, name
        assert re.search(rf"`(tfdist_rnn\.)?{name}\b", manual), name


def test_help_flag_errors_and_dry_runs_do_not_import_tensorflow():
    commands = [[verb, flag] for verb in LEVELS[1] for flag in ("--help", "--no_such_flag")]
    commands += [["train", "--units=0"], ["launch", "--cluster_spec=cluster_specs/local_workers2.json", "--dry_run"]]
    script = (
        "import sys; from tfdist_rnn.__main__ import main\n"
        f"statuses = [main(each) for each in {commands}]\n"
        "print(statuses, sorted({'tensorflow', 'keras', 'pandas'} & set(sys.modules)))"
    )
    assert python("-c", script, cwd=ROOT).stdout.splitlines()[-1] == f"{[0, 1] * 5 + [1, 0]} []"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]+`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
