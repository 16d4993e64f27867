"""Words for the ways in which a graph is cut."""

from gradlab._trace.model import Node
from gradlab._trace.record import Record

# The kind of cut: (what happens there, what to do about it).
_BY_KIND = {
    "detach": (
        "detached from the graph here",
        "keep the graph: no `detach`, and only torch operations (no NumPy) up to the loss",
    ),
    "data": ("`.data` drops the graph here", "use the tensor itself, not its `.data`"),
    "item": ("becomes a Python number here", "keep the tensor; use `.item()` only for logging"),
    "numpy": ("becomes a NumPy array here", "do this computation with torch operations"),
    "no_grad": (
        "no graph is built under this",
        "run this with grad enabled; to freeze a module and still let gradient pass through it,"
        " call `requires_grad_(False)` on it",
    ),
    "checkpoint": (
        "a reentrant checkpoint builds no graph when none of its inputs requires grad",
        "pass `use_reentrant=False`",
    ),
    "constructor": (
        "copied into a new tensor with no history here",
        "use the tensor as it is: join several with `torch.stack`, and give computed weights to"
        " `F.linear` and the like",
    ),
    "integer": (
        "has an integer or boolean result, which carries no gradient",
        "use a smooth stand-in, such as `softmax` for `argmax` or `sigmoid` for a threshold, or"
        " pass the gradient straight through, as in `x + (snapped - x).detach()`",
    ),
    "grad": ("the gradients get no graph of their own", "pass `create_graph=True`"),
    "gather": (
        "gathers the values without their graph",
        "gather with `torch.distributed.nn.all_gather`, or put this rank's own tensor back in its"
        " place among the results",
    ),
    "deepcopy": (
        "the copy's parameters are new leaves, with no path back",
        "compute the new weights from the original's, and run them with"
        " `torch.func.functional_call`",
    ),
    "sample": ("`sample()` carries no gradient", "draw it with `rsample()`"),
    "draw": (
        "a discrete sample carries no gradient",
        "put the sample's `log_prob` in the loss, weighted by its result, or use"
        " `F.gumbel_softmax`",
    ),
    "opaque": ("has no derivative", "use a differentiable operation"),
}
_DETACHED_WEIGHTS = (
    "takes the weights without their graph",
    "use the tensors of `parameters()` or `named_parameters()` as they are: `state_dict()` and"
    " `detach()` give only their values",
)


def describe_cut(record: Record, cut: Node) -> tuple[str, str]:
    """What happens at the cut, and what to do about it."""
    if (cut.op, cut.call) == ("integer", "multinomial"):
        return _BY_KIND["draw"]
    sources = (record.nodes[source].param for source in cut.inputs)
    if cut.op == "detach" and any(p is not None and not record.params[p].plain for p in sources):
        return _DETACHED_WEIGHTS
    return _BY_KIND.get(cut.op, _BY_KIND["opaque"])
