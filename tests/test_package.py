"""The shape of the package: its public names, the direction of its imports, and what loads TensorFlow."""

import ast
import collections
import graphlib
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
    ["serving"],
    ["interop"],
    ["training"],
    ["checkpoint"],
    ["state"],
    ["layers"],
    ["kernels"],
    ["data"],
    ["cluster"],
    ["kernels.native"],  # Servers register its ops.
    ["weights"],
    ["_compat"],
    ["runtime", "scratch", "storage", "log", "errors", "nested", "shapes", "_keras_registry"],
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
STANDARD_UNDERSCORES = {"_replace", "_asdict", "_fields", "_exit"}
PRIVATE_MODULES = ("keras.src", "tensorflow.python", "tensorflow.core", "tensorflow.compiler", "tf.__internal__")


def imports(tree):
    """Each imported name in full, such as "tfdist_rnn.errors.Error"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), each.name])) for each in node.names)


def level_of(parts):
    return LEVEL_OF.get(".".join(parts[:2]), LEVEL_OF.get(parts[0], len(LEVELS)))


def test_imports_point_down():
    upward = [
        f"{path} imports {name}"
        for path, tree in TREES.items()
        for name in imports(tree)
        if path != "__init__.py"
        and name.startswith("tfdist_rnn.")
        and level_of(name.split(".")[1:]) < level_of(path.removesuffix(".py").split("/"))
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    modules = {"tfdist_rnn." + path.removesuffix(".py").replace("/", "."): tree for path, tree in TREES.items()}
    needs = {
        module: {each for name in imports(tree) for each in (name, name.rpartition(".")[0]) if each in modules}
        for module, tree in modules.items()
    }
    graphlib.TopologicalSorter(needs).prepare()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD_UNDERSCORES


def private_uses(tree):
    """Underscore names that the module reads and did not define, and private modules of Keras and TensorFlow."""
    own = {getattr(node, "name", None) for node in ast.walk(tree) if not isinstance(node, ast.alias)}
    own |= {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if (is_private(node.attr) and node.attr not in own) or ast.unparse(node) in PRIVATE_MODULES:
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "shadowed"):
            names = [*(getattr(each, "value", None) for each in node.args[1:2]), *(each.arg for each in node.keywords)]
            yield from (name for name in names if isinstance(name, str) and is_private(name))
    for name in imports(tree):
        is_ours = name.startswith(("tfdist_rnn._compat", "tfdist_rnn._keras_registry"))
        if name.startswith(PRIVATE_MODULES) or any(map(is_private, name.split(".")[2 if is_ours else 0 :])):
            yield name


@pytest.mark.parametrize(
    "source",
    [
        "layer._cell",
        "from tfdist_rnn.layers.naming import _children",
        "getattr(tensor, '_keras_mask', None)",
        "shadowed(optimizer, _iterations=0)",
        "from keras.src import backend",
        "tf.__internal__.tracking",
    ],
)
def test_the_underscore_rule_sees_each_kind_of_use(source):
    assert list(private_uses(ast.parse(source)))


def test_only_compat_reads_what_is_private_to_another_module():
    outside = {path: list(private_uses(tree)) for path, tree in TREES.items() if not path.startswith("_compat/")}
    assert not {path: uses for path, uses in outside.items() if uses}


def test_nothing_mocks_or_reads_a_frames_locals():
    assert not [path for path, tree in TREES.items() if re.search(r"\bunittest\b|f_locals", ast.unparse(tree))]


def test_imports_stand_at_the_top_except_at_the_documented_doors():
    doors = {
        path
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if (isinstance(node, ast.FunctionDef) and list(imports(node)))
        or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"))
    }
    table = (ROOT / "docs/development.md").read_text().split("| Door |")[1].split("\n\n")[0]
    assert doors == set(re.findall(r"`([\w/]+\.py)`", table))


def test_no_two_classes_have_one_name():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not [name for name, count in collections.Counter(names).items() if count > 1]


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
