"""A whole model's forward pass, which is run once on the planner to give its plan."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.arrays import DType
from imkern.runtime.blocks import BLOCKS
from imkern.runtime.blocks.block import Packing, all_rows
from imkern.runtime.blocks.weights import Gradients, LayerNorm, Weights
from imkern.runtime.contract import Field, Lookup, Norm, Rotary
from imkern.runtime.engine.fusion import without_unread
from imkern.runtime.engine.operations import TEXTS, TOKENS, Matrix
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.planner import PlannedProduct, Planner, Target, Value
from imkern.runtime.engine.spec import Dense, LayerSpec, ModelSpec, Step
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.equation import Equation


def plan_of(outline: ModelSpec, target: Target) -> Plan:
    p = Planner(target)
    sequences, places = p.input("offsets", TEXTS), p.input("places", TOKENS)
    positions = p.input("positions", TOKENS)
    x = _embedded(p, outline, positions).to(outline.dtype)
    rotaries = {}
    for kind, values, factor in outline.frequencies:
        angles = Rotary(*(p.new(TOKENS, values.shape[0]) for _ in range(2)))
        rotaries[kind] = p.angles(positions, values, factor, p.state, rotary=angles)
    packing = Packing(sequences, places, rotaries)
    # If the head reads first tokens alone, the last layer gives no others.
    last = len(outline.layers) - 1 if outline.reads_first_token_only else None
    for number, layer in enumerate(outline.layers):
        convolution = None if number else outline.convolution
        first_only = number == last and not convolution
        h = _layer(p, layer, x, packing, first_only).to(outline.dtype)
        if convolution:
            radius, dense, norm = convolution
            near = p.like(x, width=(2 * radius + 1) * x.buffer.width)
            p.neighbours(x.to(p.state), sequences, places, radius, y=near)
            h = _normed(p, _through(p, [dense], near), norm, h.to(p.state)).to(outline.dtype)
        x = h
    x = _normed(p, x.to(p.state), outline.final_norm) if outline.final_norm else x
    outputs = [x] if outline.hidden else []
    if head := outline.head:
        x = x.to(p.state)
        if head.pooling and x.buffer.rows == TOKENS:
            skipped = p.input("skipped", TEXTS) if head.skips_prompt else None
            pooled = p.new(TEXTS, len(head.pooling) * x.buffer.width)
            x = p.pool(x, sequences, skipped, head.pooling, y=pooled)
        outputs.append(_through(p, head.steps, x))
    return without_unread(p.plan(outputs))


def plan_of_layer(layer: LayerSpec, target: Target, width: int, given: DType, out: DType) -> Plan:
    """From `vectors` in the dtype `given`, and any rotary `cos` and `sin`, to h in `out`."""
    p, half = Planner(target), width // layer.settings.heads // 2
    sequences, places = p.input("offsets", TEXTS), p.input("places", TOKENS)
    angles = Rotary(*(p.input(name, TOKENS, half, p.state) for name in Rotary._fields))
    packing = Packing(sequences, places, {layer.settings.rotary or "": angles})
    h = _layer(p, layer, p.input("vectors", TOKENS, width, given), packing)
    return without_unread(p.plan([h.to(out)]))


def _embedded(p: Planner, outline: ModelSpec, positions: Value) -> Any:
    words, types, position_table, steps, _ = outline.embeddings
    vectors = None if words else p.input("vectors", TOKENS, outline.width, p.state)
    pairs = (words, p.input("ids", TOKENS)), (types, p.input("types", TOKENS))
    lookups = tuple(Lookup(*pair) for pair in (*pairs, (position_table, positions)) if pair[0])
    for table, _ in lookups:
        _check_shape("table of embeddings", table, None, outline.width)
    return _through(p, steps, p.embed(vectors, lookups, y=p.new(TOKENS, outline.width)))


def _layer(p: Any, layer: LayerSpec, x: Any, packing: Packing, first_only: bool = False) -> Any:
    block, solver = BLOCKS[layer.block], solver_for(layer.connection)
    settings, relative, hidden = layer.settings, layer.relative, x.buffer.width
    block.check(hidden, layer.modules[0].weight.device, layer.arrays)
    if hidden % settings.heads:
        raise ImkernError(f"The model's {settings.heads} heads do not divide its width, {hidden}.")
    if settings.rotary is not None:
        half = packing.rotaries[settings.rotary].cos.buffer.width  # type: ignore[attr-defined]
        _check_shape("rotary table", SimpleNamespace(shape=(2 * half,)), hidden // settings.heads)
    if relative:
        _check_shape("relative bias", relative.bias, None, settings.heads)
        _check_shape("table of position keys", relative.keys, hidden, None)
        _check_shape("table of position queries", relative.queries, hidden, None)
    modules: dict[str, Any] = {module.name: module for module in layer.modules}

    def product(name: str, names: Sequence[str]) -> Any:
        _, weights, biases = zip(*(modules[name] for name in names), strict=True)
        norm = modules.get(block.NORM_BEFORE.get(name, ""), ())[1:]
        return PlannedProduct(p, Matrix(weights, biases, p.target.products, (*filter(None, norm),)))

    linears = {name: product(name, names) for name, names in block.PRODUCTS.items()}
    norms = {
        name: LayerNorm(p, weight, bias, Gradients())
        for name, weight, bias in layer.modules
        if name in block.NORMS
    }
    weights = Weights(p, p.target.products, p.operand, p.state, linears, norms, relative)
    bound = block(weights, settings, packing, None)
    x = x if p.target.narrow and x.buffer.dtype == p.operand else x.to(p.state)
    rows = (lambda h: p.first_rows(h, packing.sequences)) if first_only else all_rows
    return solver.infer(Equation(bound, x, Field(*solver.field)), rows)


def _normed(p: Planner, x: Value, norm: Norm, skip: Value | None = None) -> Any:
    for part in norm.weight, norm.bias:
        _check_shape("LayerNorm", part, x.buffer.width)
    return p.layer_norm(x, skip, norm)


def _through(p: Planner, steps: Sequence[Step], x: Value) -> Any:
    for step in steps:
        if isinstance(step, Dense):
            _check_shape("Linear", step.weight, None, x.buffer.width)
            _check_shape("bias", step.bias, step.weight.shape[0])
            matrix = Matrix((step.weight,), (step.bias,), p.state)  # type: ignore[arg-type]
            x = PlannedProduct(p, matrix).apply(x, bias=True)
            x = p.activate(x, step.activation, False) if step.activation else x
        elif isinstance(step, Norm):
            x = _normed(p, x, step)
        else:
            x = p.normalize(x)
    return x


def _check_shape(what: str, weight: Any, *needed: int | None) -> None:
    """Kernels trust shapes. None stands for any size."""
    if weight is None:
        return
    sizes = zip(weight.shape, needed, strict=False)
    if len(weight.shape) != len(needed) or any(want not in (None, size) for size, want in sizes):
        raise ImkernError(
            f"The model's {what} has the shape {tuple(weight.shape)}, which does not fit the rest."
        )
