"""What PyTorch's CUDA kernels assert about the values in their arguments."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from gpudebug.units import format_count

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MASKS = (torch.bool, torch.uint8)


class Demand(NamedTuple):
    """What one argument must hold."""

    tensor: Any
    breaks: Callable[[Any], Any]  # gives a mask of the elements, or of the rows, that fail
    noun: str  # of one element
    plural: str
    rule: str  # `{}` stands for the name of `subject`
    advice: str
    subject: Any = None


_Rule = Callable[[dict[str, Any]], Iterator[Demand]]


def _indices(
    tensor: Any, least: int, size: int, *words: str, subject: Any = None, but: int | None = None
) -> Iterator[Demand]:
    def breaks(values: Any) -> Any:
        values = values.long()
        outside = values != values.clamp(least, size - 1) if size else values == values
        return outside if but is None else outside & (values != but)

    if tensor.dtype in _INTEGERS:
        noun, plural, rule, advice = words
        yield Demand(tensor, breaks, noun, plural, rule, advice, subject)


def _positions(index: Any, array: Any, dim: int | None, from_end: bool) -> Iterator[Demand]:
    if not array.numel() or (dim is not None and not -(rank := array.dim() or 1) <= dim < rank):
        return  # PyTorch has its own word on these, and launches nothing
    if dim is None or not array.dim():
        size, rule = array.numel(), f"{{}} has {format_count(array.numel(), 'element')}"
    else:
        size = array.shape[dim]
        rule = f"dimension {dim % array.dim()} of {{}} has size {size}"
    advice = f"keep the indices from {-size * from_end} to {size - 1}"
    yield from _indices(
        index, -size * from_end, size, "index", "indices", rule, advice, subject=array
    )


def _along_dim(given: dict[str, Any], from_end: bool = False) -> Iterator[Demand]:
    return _positions(given["index"], given["self"], given.get("dim"), from_end)


def _take_along_dim(given: dict[str, Any]) -> Iterator[Demand]:
    if given["dim"] is None or not _take_along_dim_wraps():
        yield from _positions(given["indices"], given["self"], given["dim"], from_end=False)


@functools.cache
def _take_along_dim_wraps() -> bool:
    """As it does in newer versions."""
    ones = torch.ones(1, dtype=torch.int64, device="cpu")
    try:
        ones.take_along_dim(ones, 0)
    except (IndexError, RuntimeError):
        return False
    return True


def _subscript(given: dict[str, Any]) -> Iterator[Demand]:
    array, dim, found = given["self"], 0, []
    for index in given["indices"]:
        if index is not None and not index.numel():
            return
        if index is not None and index.dtype in _MASKS:
            dim += index.dim() - 1
        elif index is not None:
            found.append((index, dim))
        dim += 1
    for index, dim in found:
        yield from _positions(index, array, dim, from_end=True)


def _embedding(given: dict[str, Any], from_end: bool = False) -> Iterator[Demand]:
    weight = given["weight" if "weight" in given else "self"]
    if weight.dim() == 2:
        size = weight.shape[0]
        rule = f"the embedding has {format_count(size, 'row')}"
        advice = f"keep the indices from 0 to {size - 1}, or give the embedding more rows"
        yield from _indices(
            given["indices"], -size * from_end, size, "index", "indices", rule, advice
        )


def _embedding_bag(given: dict[str, Any]) -> Iterator[Demand]:
    yield from _embedding(given)
    count = given["indices"].numel()
    rule = f"the bags share {format_count(count, 'index', 'indices')}"
    advice = f"keep the offsets from 0 to {count}"
    yield from _indices(given["offsets"], 0, count + 1, "offset", "offsets", rule, advice)


def _labels(given: dict[str, Any], least: int = 0) -> Iterator[Demand]:
    if scores := given["self"].shape:
        size, ignored = scores[len(scores) > 1], given.get("ignore_index")
        rule = f"the output has {format_count(size, 'class', 'classes')}"
        advice = f"number the labels from 0 to {size - 1}, or give the model more outputs"
        advice += "" if ignored is None else f"; only {ignored}, the `ignore_index`, is left out"
        yield from _indices(
            given["target"], least, size, "label", "labels", rule, advice, but=ignored
        )


def one_hot(given: dict[str, Any]) -> Iterator[Demand]:
    size = given.get("num_classes", -1)
    if size == -1:  # as many as it takes
        rule, advice, size = "a label cannot be negative", "number the labels from 0", 2**63
    else:
        rule, advice = f"`num_classes` is {size}", f"number the labels from 0 to {size - 1}"
    return _indices(given["self"], 0, size, "label", "labels", rule, advice)


def _unpooling(given: dict[str, Any]) -> Iterator[Demand]:
    size = math.prod(given["output_size"])
    rule = f"a channel of the output has {format_count(size, 'element')}"
    advice = "pass the size of the pooling's input as `output_size`"
    return _indices(given["indices"], 0, size, "index", "indices", rule, advice)


def _between(tensor: Any, most: float, *words: str) -> Iterator[Demand]:
    if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        noun, plural, rule, advice = words
        yield Demand(tensor, lambda x: x != x.clamp(0, most), noun, plural, rule, advice)


def _binary_cross_entropy(given: dict[str, Any]) -> Iterator[Demand]:
    rule = "binary cross-entropy needs values from 0 to 1"
    advice = "give logits to `binary_cross_entropy_with_logits`, or look for NaN with --tensors"
    yield from _between(given["self"], 1, "input", "inputs", rule, advice)
    yield from _between(given["target"], 1, "target", "targets", rule, "scale the targets")


def _bernoulli(given: dict[str, Any]) -> Iterator[Demand]:
    words = "a probability lies from 0 to 1", "clamp the probabilities"
    return _between(given.get("p", given["self"]), 1, "probability", "probabilities", *words)


def _poisson(given: dict[str, Any]) -> Iterator[Demand]:
    words = "a rate is 0 or more", "clamp the rates"
    return _between(given["self"], math.inf, "rate", "rates", *words)


def _multinomial(given: dict[str, Any]) -> Iterator[Demand]:
    weights = given["self"]
    if weights.is_floating_point() and weights.dim() in (1, 2):
        words = "probability", "probabilities", "multinomial needs them finite and not negative"
        advice = "pass probabilities rather than logits, or look for NaN with --tensors"
        yield from _between(weights, torch.finfo(weights.dtype).max, *words, advice)
        rule, advice = "multinomial has nothing to draw", "leave a choice unmasked in each row"
        whole = "rows" if weights.dim() == 2 else "probabilities"
        yield Demand(weights, lambda x: ~x.any(-1), "only zeros", whole, rule, advice)


def _masked_scatter(given: dict[str, Any]) -> Iterator[Demand]:
    mask, count = given["mask"], given["source"].numel()
    if mask.dtype == torch.bool:
        mask = mask.expand(torch.broadcast_shapes(mask.shape, given["self"].shape))
        rule = f"the source has only {format_count(count, 'element')}"
        advice = "give the source an element for each True in the mask"

        def breaks(values: Any) -> Any:
            return values & (values.reshape(-1).cumsum(0).view(values.shape) > count)

        yield Demand(mask, breaks, "another", "mask's elements", rule, advice)


_from_end = functools.partial(_along_dim, from_end=True)
# By an operator's name, without the underscores around it. Under `inference_mode`, composite
# operators such as `cross_entropy_loss` arrive whole.
_GROUPS: dict[str, _Rule] = {
    "embedding": _embedding,
    "embedding_renorm": functools.partial(_embedding, from_end=True),
    "embedding_bag embedding_bag_forward_only": _embedding_bag,
    "cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward": _labels,
    "nll_loss2d nll_loss2d_forward multi_margin_loss": _labels,
    "multilabel_margin_loss multilabel_margin_loss_forward": functools.partial(_labels, least=-1),
    "one_hot": one_hot,
    "gather scatter scatter_add scatter_reduce": _along_dim,
    "index_select index_add index_copy index_reduce": _along_dim,
    "index_fill take put": _from_end,
    "take_along_dim": _take_along_dim,
    "index index_put index_put_impl": _subscript,
    "max_unpool2d max_unpool3d": _unpooling,
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "poisson": _poisson,
    "multinomial": _multinomial,
    "masked_scatter": _masked_scatter,
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}


def rule_of(operator: Any) -> Callable[[Any, Any], Iterator[Demand]] | None:
    """What gives the demands of a call, from its positional and keyword arguments."""
    schema = getattr(operator, "_schema", None)
    if schema is None or operator.namespace != "aten":
        return None
    rule = _RULES.get(schema.name.rpartition("::")[2].strip("_"))
    if rule is None or any(
        "str" in str(each.type) and each.name == "dim" for each in schema.arguments
    ):
        return None
    names = [each.name for each in schema.arguments]
    defaults = {each.name: each.default_value for each in schema.arguments}
    return lambda args, kwargs: rule(defaults | dict(zip(names, args, strict=False)) | kwargs)
