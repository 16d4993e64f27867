"""Words for the ways in which a graph is cut."""

# How: (what happens there, what to do about it).
MANNERS = {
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
        "use a smooth stand-in, such as `softmax` for `argmax` or `sigmoid` for a threshold",
    ),
    "grad": ("returns gradients with no graph of their own", "pass `create_graph=True`"),
    "opaque": ("has no derivative", "use a differentiable operation"),
}


def manner(how: str) -> tuple[str, str]:
    return MANNERS.get(how, MANNERS["opaque"])
