"""Renders each template once per dtype, or for those that it sets as `dtypes`.

A template whose name starts with `_` only serves others.
"""

import os
import re
from pathlib import Path

from jinja2 import (
    ChoiceLoader,
    Environment,
    FileSystemLoader,
    FunctionLoader,
    StrictUndefined,
    TemplateError,
    TemplateNotFound,
    TemplateSyntaxError,
)

from kgen.dtypes import DTYPES

TEMPLATES = Path(__file__).parent
GENERATED = TEMPLATES.parent / "generated"
SUFFIX = ".py.jinja"
OWN_ORIGIN = "kgen/templates"
HEADER = "# Rendered from {} by `kgen generate`. Do not edit.\n"
# What any template may extend, and the file that it is.
PUBLIC = {"kgen/row_reduction.py.jinja": "_row_reduction.py.jinja"}


def _public(name: str) -> str | None:
    return (TEMPLATES / PUBLIC[name]).read_text("utf-8") if name in PUBLIC else None


def environment_for(folder: Path) -> Environment:
    return Environment(
        loader=ChoiceLoader([FileSystemLoader(folder, encoding="utf-8-sig"), FunctionLoader(_public)]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_one(path: Path) -> dict[str, str]:
    """The template's text for each of its dtypes."""
    environment = environment_for(path.parent)
    texts = {}
    try:
        template = environment.get_template(path.name)
        for dtype in DTYPES.values():
            module = template.make_module({"name": path.name.removesuffix(SUFFIX), "dtype": dtype})
            if dtype.name in (own := getattr(module, "dtypes", DTYPES)):
                texts[dtype.name] = str(module)
    except TemplateSyntaxError as error:
        raise ValueError(f"a template is faulty ({error.filename}, line {error.lineno}): {error.message}") from error
    except TemplateNotFound as error:
        raise FileNotFoundError(f"there is no template {path.parent / str(error.name)}") from error
    except (TemplateError, UnicodeDecodeError, ArithmeticError, TypeError) as error:
        raise ValueError(f"a template is faulty ({path}): {error}") from error
    if isinstance(own, str) or not set(own) <= set(DTYPES):
        raise ValueError(f"a template is faulty ({path}): `dtypes` is a list from {', '.join(DTYPES)}, not {own!r}")
    return texts


def render_all(templates: Path = TEMPLATES, origin: str = OWN_ORIGIN) -> dict[str, str]:
    """The text of every generated file, by file name. Their headers call the templates' folder `origin`."""
    if not (paths := sorted(templates.glob(f"[!_.]*{SUFFIX}"))):
        raise ValueError(f"{templates} has no templates, which are named NAME{SUFFIX}")
    files = {
        f"{path.name.removesuffix(SUFFIX)}_{dtype}.py": HEADER.format(f"{origin}/{path.name}") + text
        for path in paths
        for dtype, text in render_one(path).items()
    }
    if (templates, origin) == (TEMPLATES, OWN_ORIGIN):
        files["__init__.py"] = '"""Kernels rendered from kgen/templates by `kgen generate`. Do not edit."""\n'
    return files


def differences(folder: Path, templates: Path = TEMPLATES) -> dict[str, str]:
    """The files of `folder` that are `changed`, `missing` or `orphaned`."""
    return _compare(folder, templates)[1]


def write(folder: Path, templates: Path = TEMPLATES) -> dict[str, str]:
    """Mends every difference, and returns them."""
    wanted, found = _compare(folder, templates)
    folder.mkdir(parents=True, exist_ok=True)
    for name in found:
        if name in wanted:
            (folder / name).write_text(wanted[name], "utf-8")
        else:
            (folder / name).unlink()
    return found


def _compare(folder: Path, templates: Path) -> tuple[dict[str, str], dict[str, str]]:
    """kgen's own folder holds nothing else. In a user's, only a header shows that a file may be replaced or removed."""
    is_own = (templates, folder) == (TEMPLATES, GENERATED)
    origin = OWN_ORIGIN if is_own else Path(os.path.relpath(templates.resolve(), folder.resolve())).as_posix()
    wanted = render_all(templates, origin)
    present = {path.name: path.read_text("utf-8", errors="replace") for path in folder.glob("*.py") if path.is_file()}
    found = dict.fromkeys(wanted.keys() - present.keys(), "missing")
    for name, text in present.items():
        if name not in wanted:
            stem, _, dtype = name.removesuffix(".py").rpartition("_")
            if is_own or (dtype in DTYPES and text.startswith(HEADER.format(f"{origin}/{stem}{SUFFIX}"))):
                found[name] = "orphaned"
        elif text != wanted[name]:
            if not is_own and not re.match(HEADER.format(".+"), text):
                raise FileExistsError(f"{folder / name} is in the way, and kgen did not render it; move or delete it")
            found[name] = "changed"
    return wanted, dict(sorted(found.items()))
