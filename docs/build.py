"""`python -m docs.build`: writes every generated page, every generated part, and the picture."""

import inspect
import re
from pathlib import Path

import jaxgpuops as jgo
from benchmarks.report import hardware, headlines, listing, picture, summary

DOCS = Path(__file__).parent
PICTURE = DOCS / "h100.png"
PARTS = {
    "gains": headlines.gains,
    "limits": headlines.limits,
    "ran on a GPU": hardware.sentence,
    "tests and rows": hardware.details,
}
INTRODUCTION = """# API reference

`python -m docs.build` writes this page from the docstrings. The tests run the examples, after
`import jax`, `import jax.numpy as jnp` and `import jaxgpuops as jgo`.

Every op also takes a keyword-only `implementation`:

| Value | What runs |
| --- | --- |
| `None` | The kernels where the program is compiled for an NVIDIA GPU, and jnp code elsewhere |
| `"triton"` | The kernels, or an error that says why not |
| `"interpret"` | The same kernels on the CPU, slowly. It needs the `interpret` extra. |
| `"xla"` | The reference: plain jnp code, which XLA can fuse with its neighbours |
| `"cpu"` | What a CPU runs by default: the reference, or jnp code that is faster there |
"""


def documented():
    """Each public module, with its functions and classes by name."""
    others = (jgo.nnx, jgo.linen, jgo.tables, jgo.sparse, jgo.graph, jgo.primitives, jgo.extend)
    for module in (jgo, *others):
        members = {name: getattr(module, name) for name in module.__all__}
        yield module, {n: m for n, m in members.items() if callable(m) and m.__name__ == n}


def _methods(name, member):
    own = vars(member) if inspect.isclass(member) else ()
    found = [(f"{name}.{n}", getattr(member, n)) for n in own if not n.startswith("_")]
    return [(n, m) for n, m in found if inspect.isroutine(m) and callable(m) and m.__doc__]


def _entry(name, member):
    parameters = inspect.signature(member).parameters.values()
    shown = [p for p in parameters if p.name not in ("self", "implementation")]
    bare = [p.replace(annotation=p.empty) for p in shown]
    text, _, example = inspect.getdoc(member).partition("Example:\n")
    text = re.sub(r"\n    +", " ", text)
    text = re.sub(r"^  (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):$", "", text, flags=re.MULTILINE).replace("\n\n\n", "\n\n")
    text = text.replace("Raises:\n", "Raises:\n\n")
    parts = [f"### {name}", f"`{name}{inspect.Signature(bare)}`", text.strip()]
    return "\n\n".join(
        parts + [f"```pycon\n{inspect.cleandoc(chr(10) + example)}\n```"] * bool(example)
    )


def _part(name):
    if name.startswith("examples/"):
        return f"```python\n{(DOCS.parent / name).read_text()}```"
    return PARTS[name]()


def _filled(page):
    """A page with what stands between each `<!-- name -->` and `<!-- end -->` written anew."""
    return re.sub(
        r"<!-- ([^>]+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{_part(found[1])}\n<!-- end -->",
        (DOCS / page).read_text(),
        flags=re.DOTALL,
    )


def pages():
    sections = [INTRODUCTION.strip()]
    for module, members in documented():
        sections += [f"## {module.__name__}", inspect.getdoc(module)]
        for name, member in members.items():
            sections += [_entry(*entry) for entry in [(name, member), *_methods(name, member)]]
    filled = {page: _filled(page) for page in ("extending.md", "hardware.md", "../README.md")}
    results = {"results.md": summary.page(), "rows.md": listing.page()}
    return {"api.md": "\n\n".join(sections) + "\n"} | results | filled


if __name__ == "__main__":
    for file, text in pages().items():
        (DOCS / file).write_text(text)
    picture.figure().savefig(PICTURE, dpi=110, metadata={"Description": picture.description()})
