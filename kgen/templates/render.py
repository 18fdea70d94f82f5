"""Renders each template once per dtype, or for those that it sets as `dtypes`.

A template whose name starts with `_` only serves others.
"""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kgen.dtypes import DTYPES

TEMPLATES = Path(__file__).parent
GENERATED = TEMPLATES.parent / "generated"
SUFFIX = ".py.jinja"


def render_all() -> dict[str, str]:
    """The text of every generated file, by file name."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    files = {"__init__.py": '"""Kernels rendered from kgen/templates by `kgen generate`. Do not edit."""\n'}
    for path in sorted(TEMPLATES.glob(f"[!_]*{SUFFIX}")):
        name = path.name.removesuffix(SUFFIX)
        header = f"# Rendered from kgen/templates/{path.name} by `kgen generate`. Do not edit.\n"
        for dtype in DTYPES.values():
            module = environment.get_template(path.name).make_module({"name": name, "dtype": dtype})
            if dtype.name in getattr(module, "dtypes", DTYPES):
                files[f"{name}_{dtype.name}.py"] = header + str(module)
    return files


def differences(folder: Path) -> dict[str, str]:
    """The files of `folder` that are `changed`, `missing` or `orphaned`."""
    wanted = render_all()
    found = {path.name: "orphaned" for path in folder.glob("*.py") if path.name not in wanted}
    for name, text in wanted.items():
        if not (folder / name).exists():
            found[name] = "missing"
        elif (folder / name).read_text("utf-8", errors="replace") != text:
            found[name] = "changed"
    return dict(sorted(found.items()))


def write(folder: Path) -> dict[str, str]:
    """Mends every difference, and returns them."""
    wanted, found = render_all(), differences(folder)
    folder.mkdir(exist_ok=True)
    for name in found:
        if name in wanted:
            (folder / name).write_text(wanted[name], "utf-8")
        else:
            (folder / name).unlink()
    return found
