"""What autograd's operations do, by their names.

Test a node with `ops.kind(node) in ops.RESHAPES`. Names are compared whole, so `Exp` is not
`Expand`, and a custom Function is never taken for the operation that it was named after.
"""

import functools

from gradlab._trace.model import Node

CUSTOM = "a custom Function"  # the `kind` of every `torch.autograd.Function`
# The whole `op` of the two Functions that stand for a region of the forward pass.
COMPILED, CHECKPOINT = "CompiledFunctionBackward", "CheckpointFunctionBackward"
MODULE_HOOK = "BackwardHookFunctionBackward"  # and of the one that calls a module's backward hooks
FIXED_POWER = "PowBackward0"  # the whole `op` of a tensor to the power of a number


def kind(node: Node) -> str:
    """The operation, such as "Addmm" for `AddmmBackward0`; for a cut, how it cuts."""
    return _kind_of(node.op)


@functools.lru_cache(maxsize=1024)
def _kind_of(op: str) -> str:
    name, backward, overload = op.partition("Backward")
    # torch numbers the overloads of its own operations, and not those of a Function.
    return CUSTOM if backward and (not overload or overload.endswith("Backward")) else name


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The result has the values of the one input, rearranged, repeated or cast.
RESHAPES = _kinds(
    "View UnsafeView ViewAsReal ViewAsComplex ReshapeAlias ReshapeCopy Squeeze Unsqueeze T"
    " Transpose Permute Expand Clone ToCopy Alias"
)
# The result is a part of the input.
PICKS = _kinds(
    "Select Slice Index IndexSelect Gather Take Split SplitWithSizes Unbind MaskedSelect"
)
JOINS = _kinds("Cat Stack")
# The result is the input, with a part of it replaced.
INSERTS = _kinds("CopySlices IndexPut IndexPutImpl SelectScatter SliceScatter")
# The values, or a mask, decide which element of the inputs each element of the result is.
EXTREMES = _kinds("Max Min Maximum Minimum Amax Amin")
CLAMPS = _kinds("Clamp ClampMin ClampMax")
MASKS = _kinds("Where MaskedFill")
# A mask or a tensor of indices decides which elements count.
SELECTIONS = MASKS | _kinds(
    "Index IndexSelect IndexPut IndexPutImpl IndexAdd IndexCopy IndexFill MaskedSelect Gather Take"
)

SUMS = _kinds("Add Sub Rsub")
NEGATIONS = _kinds("Sub Rsub Neg")
SCALINGS = _kinds("Mul Div Neg Dot")
# A layer's product of weights and data.
PRODUCTS = _kinds("Mm Addmm Bmm Mv Addmv Linear Convolution ConvolutionOverrideable")
NORMALIZATIONS = _kinds(
    "NativeLayerNorm NativeGroupNorm NativeBatchNorm NativeBatchNormLegit CudnnBatchNorm"
    " MiopenBatchNorm BatchNorm BatchNormWithUpdate FusedRmsNorm"
)
RECURRENCES = _kinds("MkldnnRnnLayer CudnnRnn MiopenRnn LstmMps")
# An operand with one axis is a bias or a gain, and no factor of a matrix product.
BIASED = NORMALIZATIONS | _kinds("Addmm Convolution ConvolutionOverrideable")
STATISTICS = EXTREMES | _kinds("Mean Sum Std StdMean")
# Losses that are smallest where their two arguments are equal.
DISTANCES = _kinds("MseLoss SmoothL1Loss HuberLoss")
EXPONENTIALS = _kinds("Exp Exp2 Expm1")
LOGARITHMS = _kinds("Log Log2 Log10 Log1P LogSoftmax LogSigmoid Logsumexp Logaddexp Logaddexp2")
SATURATING = _kinds("Sigmoid Tanh")
RECTIFIERS = _kinds("Relu Threshold")

# These have a node in the graph, and it passes on only zeros, whatever its input.
ROUNDINGS = _kinds("Round Floor Ceil Sign Trunc")
DRAWS = _kinds("Normal Bernoulli Poisson")
FLAT = ROUNDINGS | DRAWS
