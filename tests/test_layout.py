"""The folders tell the architecture."""

import ast
import sys
from graphlib import TopologicalSorter

import pytest

from imkern.runtime.solvers import SOLVERS
from tests.judging import ROOT

# A layer, and a part of one, imports only from those before it.
LAYERS = {
    "errors": "",
    "runtime": """caching arrays container display progress storage compiled contract backends
        blocks solvers engine text data folders predict certificates reading loading serving""",
    "on_torch": "kernels reference autograd engine torchrun",
    "on_transformers": "",
    "tools": """costs plots statistics reports private_folders warp evaluation training hardening
        forgetting diagnosis study export bench""",
    "cli": "",
    "auto": "",
    "__main__": "",
}
# What importing a module may bring in, with all that the layers before it may.
LIBRARIES = {
    "runtime": """numpy tokenizers safetensors huggingface_hub tqdm regex confusable_homoglyphs
        symspellpy starlette uvicorn pydantic pydantic_core prometheus_client""",
    "on_torch": "torch triton osqp scipy",
    "on_transformers": "transformers peft",
}
# These reach a later layer when a call needs it: for a GPU, an unknown family or a live model.
REACHING_UP = {
    "imkern.runtime.backends",
    "imkern.runtime.engine.frozen",
    "imkern.runtime.reading",
    "imkern.runtime.certificates.served",
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "imkern").glob("*/**/*.py")
} | {f"imkern.{name}": ROOT / f"imkern/{name}.py" for name in ("errors", "auto", "__main__")}
TREES = {module: ast.parse(path.read_bytes()) for module, path in FILES.items()}


def imports(module, at_once):
    """Those that run when it is imported, or also those in functions and under TYPE_CHECKING."""
    for node in TREES[module].body if at_once else ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in whole)


def place(module):
    _, layer, part, *_ = *module.split("."), None
    parts = LAYERS[layer].split()
    return [*LAYERS].index(layer), parts.index(part) if parts and part else -1


def own_imports(module):
    """`imkern` itself only names its version and lazy attributes, so anything may import it."""
    found = {name for name in imports(module, False) if name in FILES and name != module}
    if module in REACHING_UP:
        deferred = found - {*imports(module, True)}
        later = {name for name in deferred if place(name)[0] > place(module)[0]}
        assert later, f"{module} no longer reaches up"
        return found - later
    return found


def test_imports_point_one_way():
    assert {path.stem for path in (ROOT / "imkern").glob("[!_]*.py")} == {"errors", "auto"}
    assert not [(own, to) for own in FILES for to in own_imports(own) if place(to) > place(own)]


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: own_imports(module) for module in FILES}).prepare()


@pytest.mark.parametrize("layer", LIBRARIES)
def test_a_layer_imports_only_its_libraries(layer):
    layers = [*LIBRARIES][: [*LIBRARIES].index(layer) + 1]
    allowed = {"imkern", *sys.stdlib_module_names, *" ".join(map(LIBRARIES.get, layers)).split()}
    modules = [module for module in FILES if module.split(".")[1] == layer]
    found = {(own, name.split(".")[0]) for own in modules for name in imports(own, True)}
    assert len(found) > 50
    assert not [pair for pair in found if pair[1] not in allowed]


def test_nothing_on_torch_knows_transformers():
    modules = [module for module in FILES if module.startswith("imkern.on_torch")]
    libraries = {name.split(".")[0] for module in modules for name in imports(module, False)}
    assert "triton" in libraries
    assert not libraries & {"transformers", "peft"}


def test_nothing_compares_a_solvers_name():
    comparisons = [
        (module, node)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
    ]
    assert comparisons
    assert not [
        module
        for module, comparison in comparisons
        for part in ast.walk(comparison)
        if isinstance(part, ast.Constant) and part.value in SOLVERS
    ]
