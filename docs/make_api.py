"""Writes `api.md`, beside this file, from the docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import tfdist_rnn

HEAD = """# API reference

`make docs` writes this page from the docstrings. Each example runs as a test, with `tfdist_rnn`, `keras`, `np` (NumPy)
and `tf` imported. `Nested` is an array or a tensor, or lists, tuples and dicts of them.
"""


def documented():
    """Each public name, and each documented member that we wrote for a class, in the order of the source."""
    for name in sorted(tfdist_rnn.__all__, key=str.lower):
        value = getattr(tfdist_rnn, name)
        yield name, value
        bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("tfdist_rnn")]
        for member in dict.fromkeys(member for base in bases for member in vars(base)):
            attribute = getattr(value, member, None)
            is_code = inspect.isfunction(attribute) or isinstance(attribute, property)
            is_public = member == "__call__" or not member.startswith("_")
            if is_public and is_code and attribute.__doc__ and member not in ("reset_states", "build"):
                yield f"{name}.{member}", attribute


def signature(name, value):
    """As the source has it, since `inspect` spells types differently from one version to the next."""
    if isinstance(value, property):
        return None
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    if inspect.isclass(value):
        node = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
        if node is None or node.args.posonlyargs or len(node.args.args) == 1:
            return None
    node.args.args = [each for each in node.args.args if each.arg != "self"]
    returned = "" if inspect.isclass(value) else f" -> {ast.unparse(node.returns)}"
    listed = ast.unparse(node.args).replace("=", " = ")
    line = f"{name}({listed}){returned}"
    if len(line) <= 110:
        return line
    arguments = re.split(r", (?=\*|\w+:)", listed)
    return "\n".join([f"{name}(", *(f"    {each}," for each in arguments), f"){returned}"])


def as_markdown(docstring):
    """Turns each section, such as `Args:`, into a table, and examples into a code block."""
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Examples):\n", docstring, flags=re.MULTILINE)
    blocks = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Examples":
            blocks.append(f"```pycon\n{body}\n```")
        elif title == "Returns":
            blocks.append(f"Returns: {' '.join(body.split())}")
        else:
            entries = (
                " ".join(each.split()).replace("|", r"\|").split(": ", 1) for each in re.split(r"\n(?=\S)", body)
            )
            heading = {"Args": "Argument | Meaning", "Attributes": "Attribute | Meaning", "Raises": "Raises | When"}
            rows = [f"| `{names.replace(', ', '`, `')}` | {meaning} |" for names, meaning in entries]
            blocks.append("\n".join([f"| {heading[title]} |", "|---|---|", *rows]))
    return blocks


def render():
    blocks = [HEAD.strip()]
    for name, value in documented():
        blocks.append(f"{'###' if '.' in name else '##'} `{name}`")
        if call := signature(name, value):
            blocks.append(f"```text\n{call}\n```")
        blocks += as_markdown(inspect.getdoc(value))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render())
