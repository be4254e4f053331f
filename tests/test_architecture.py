"""The rules of docs/concepts/architecture.md that import-linter cannot check."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import omni_core
from omni_core.plugin.families import installed_families
from support.docs import ROOT

CORE = Path(omni_core.__file__).parent
SOURCES = sorted(ROOT.glob("packages/*/src/**/*.py"))

FAMILY_NAMES = {
    "cosmos3": r"cosmos",
    "cosmos3_edge": r"cosmos.*edge|nemotron",
    "helios": r"helios",
    "hidream": r"hidream",
    "kokoro": r"kokoro",
    "minimax_h3": r"minimax|(?<![a-z])h3|fasth3",
    "omnivoice": r"omnivoice",
    "pi05": r"pi0\.?5",
    "qwen_image": r"qwen[-_ ]?image",
    "qwen_omni": r"qwen[0-9._]*[-_ ]?omni|thinker",
    "wan": r"(?<![a-z])wan(?![a-z])|(?-i:Wan[A-Z0-9]|[a-zL]Wan(?![a-z]))",
    "z_image": r"(?<![a-z])z[-_]?image",
}
NAMED_TUPLE_METHODS = {"_asdict", "_replace", "_fields", "_make"}
STANDARD_LIBRARY_NAMES = {"_exit"}


def shown(path):
    return str(path.relative_to(ROOT / "packages"))


def family_mentions(source, pattern):
    lines = enumerate(source.splitlines(), 1)
    return [number for number, line in lines if re.search(pattern, line, re.IGNORECASE)]


def is_private(name):
    is_allowed = name in NAMED_TUPLE_METHODS | STANDARD_LIBRARY_NAMES
    return bool(re.match(r"_[A-Za-z]", name)) and not is_allowed


def private_uses(source):
    """Yields the private names that a file imports, or reads on an object other than its own."""
    tree = ast.parse(source)
    # A class may use the private members of another instance of a class in its own file.
    defined_here = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            defined_here.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            defined_here.add(node.attr)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names = [] if node.attr in defined_here else [node.attr]
            if ast.unparse(node.value) in ("cls", "super()"):
                names = []
        elif isinstance(node, ast.ImportFrom) and not (node.module or "").startswith("omni_cpu"):
            names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            names = [str(getattr(node.args[1], "value", ""))]
        else:
            continue
        yield from (f"{node.lineno}: {name}" for name in names if is_private(name))


def undocumented(source):
    """Yields the public classes and functions that do not start by saying what they are for."""
    tree = ast.parse(source)
    definitions = [("the module", tree)]
    for node in tree.body:
        is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if not is_definition or node.name.startswith("_"):
            continue
        definitions.append((node.name, node))
        # A subclass's methods may be overrides, which their base class describes.
        if isinstance(node, ast.ClassDef) and not node.bases:
            for method in node.body:
                is_method = isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef)
                if is_method and not method.name.startswith("_") and not is_accessor(method):
                    definitions.append((f"{node.name}.{method.name}", method))
    for name, node in definitions:
        is_overload = "overload" in map(ast.unparse, getattr(node, "decorator_list", ()))
        if not ast.get_docstring(node) and not is_overload:
            yield name


def is_accessor(method):
    return any(ast.unparse(decorator).endswith(".setter") for decorator in method.decorator_list)


def test_the_checks_notice_what_they_are_for():
    assert family_mentions("x = 1\n# As AutoencoderKLWan does.", FAMILY_NAMES["wan"]) == [2]
    assert not family_mentions("wanted = Wanted(swan)", FAMILY_NAMES["wan"])
    source = "from torch.utils._pytree import x\nm._forward_hooks\ngetattr(m, '_cp_plan')\nself._a"
    assert len(list(private_uses(source))) == 3
    assert list(undocumented('"""A."""\nclass B:\n    def c(self): ...\ndef _d(): ...')) == [
        "B",
        "B.c",
    ]


@pytest.mark.parametrize("folder", FAMILY_NAMES)
def test_a_family_is_named_only_under_families(folder):
    assert (CORE / "families" / folder).is_dir()
    mentions = [
        f"{shown(path)}:{line}"
        for path in SOURCES
        if not path.is_relative_to(CORE / "families")
        for line in family_mentions(path.read_text(), FAMILY_NAMES[folder])
    ]
    assert not mentions


def test_each_family_with_code_and_a_recipe_is_in_that_check():
    with_recipes = {
        recipe.path.parent.name
        for family in installed_families()
        if family.package == "omni-core"
        for recipe in family.record.recipes
    }
    assert with_recipes - {"voice_chat"} == FAMILY_NAMES.keys()


def test_private_names_are_used_only_in_internals():
    uses = [
        f"{shown(path)}:{use}"
        for path in CORE.glob("**/*.py")
        if not path.is_relative_to(CORE / "internals")
        for use in private_uses(path.read_text())
    ]
    assert not uses


def test_only_internals_reads_the_source_text_of_a_library():
    readers = [path for path in CORE.glob("**/*.py") if "getsource" in path.read_text()]
    assert {path.parent.name for path in readers} == {"internals"}


def test_each_public_class_and_function_says_what_it_is_for():
    missing = [
        f"{shown(path)}: {name}" for path in SOURCES for name in undocumented(path.read_text())
    ]
    assert not missing


def test_a_public_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path in CORE.glob("**/*.py"):
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.MULTILINE):
            homes[name].append(str(path.relative_to(CORE)))
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_stages_has_only_a_folder_for_each_stage():
    contents = {path.name for path in (CORE / "stages").iterdir()} - {"__init__.py", "__pycache__"}
    assert contents == {"diffusion", "embed", "sight", "speech", "text", "transcribe"}


def test_the_tests_mirror_the_source():
    not_of_the_core = {"architectures", "ci", "clients", "docs", "examples", "sweep"}
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    strays = {str(folder) for folder in folders if not (CORE / folder).is_dir()}
    assert strays <= not_of_the_core
