"""What replays of a forward pass measured. Field names are the saved format.

An effect is how far a prediction moved, as a share of the predictions' typical size. Nothing here
holds a value of the data.
"""

from typing import ClassVar, Literal

from gradlab._trace.model import Data, SiteId

REPLAY_EVIDENCE = "replays"
SHOWN = 16  # the first samples or positions, whose effects are kept for drawing


class Crossing(Data):
    """The call at which a change first reached another sample, or a position that it should not."""

    call: str
    site: SiteId | None
    # reshape: it dealt the rows out anew; index: an index or a fixed order said which rows meet;
    # groups: it split the axis; statistic: it reduced the axis; state: its result went to a buffer
    kind: Literal["reshape", "index", "groups", "statistic", "state", "call"]
    given: tuple[int, ...] = ()  # the shape of its first changed operand
    result: tuple[int, ...] = ()
    harmless: SiteId | None = None  # an earlier call of the same function, which did not
    in_model: bool = False  # it is a layer, or one follows it
    on_zeros: bool = False  # the numbers that changed in its operand had all been zero
    built: SiteId | None = None  # where its weights were made
    mask: SiteId | None = None  # where the mask over pairs of positions was made, if it had one
    mask_used: SiteId | None = None
    mask_given: SiteId | None = None  # where it last changed, if torch's attention applied it
    mask_is_open: bool = False  # that mask treats the next position as it does the present one


class Samples(Data):
    """What followed when sample 0 of a batch was changed, and when all the others were."""

    input: str  # the model's name for it, if it has one
    shape: tuple[int, ...]
    axis: int | None = None  # None if no axis could be tested
    count: int = 0
    known: bool = False  # a loader, a random index, padding or shifted targets showed the axis
    mixing: float = 0.0  # the largest effect that both changes had on one prediction
    first: tuple[float, ...] = ()  # by sample, the effect of changing sample 0
    rest: tuple[float, ...] = ()
    uneven: bool = False  # sample 0 kept to itself, and others did not
    moved: Crossing | None = None  # the last reordering, if rows came out beside others' labels
    # The rest is measured only where they mix.
    crossing: Crossing | None = None  # with statistics held
    statistic: Crossing | None = None  # the first of those
    averaged: bool = False  # one of them was also used outside the loss, as for a running mean
    tokens: bool = False
    labelled: bool = False  # the prediction has a target that is neither constant nor 0, 1, 2...
    links: bool = False  # the pass has a sparse input, or one with an entry for each pair


class Positions(Data):
    """An input that holds a loss's targets, and what followed when each of some was changed."""

    input: str
    loss: SiteId | None
    lengths: tuple[int, int]  # of the input, and of the target
    shift: int  # the target of position `p` is the input at `p + shift`
    matching: float  # the share of the targets for which that is so
    tokens: bool
    has_features: bool  # the input has a third axis
    changed: tuple[int, ...]  # positions of the input
    rows: tuple[int, ...]  # positions of the prediction, with the most changed one before each
    effects: tuple[tuple[float, ...], ...]  # by those two
    blank: int = 0  # positions just after the targets' copy that are zero in every sample
    partly_held: bool = False  # latents or an earlier prediction were kept as in the real pass
    cut_out: bool = False  # the script sliced the targets from a table that the input has whole
    input_made: SiteId | None = None
    target_made: SiteId | None = None
    unscored: bool = False  # the prediction that saw its target has no effect on the loss
    crossing: Crossing | None = None


class Padding(Data):
    """What followed when the padding, or the first document in each row, was changed."""

    input: str
    kind: Literal["padding", "document"]
    count: int
    effect: float  # the largest on a prediction at another position, or of a whole sample
    positions: int = 0  # in the batch
    masked: bool = False  # the model was given a mask of them, or made one
    counted: bool = False  # its values have no effect, but a mean divides by the padded length
    misses: SiteId | None = None  # where a mask was made from the tokens, which does not mark them
    crossing: Crossing | None = None


class InputUse(Data):
    """Whether an argument of a model has any effect on a loss."""

    name: str
    model: str
    site: SiteId | None  # the model's call
    shape: tuple[int, ...]
    tokens: bool = False
    used: bool | None = None  # None if that is unknown. With an `axis`, it is about `unread` alone
    escaped: bool = False  # it was also read out of sight, and may have come back another way
    connected: bool = True  # some call passes it on towards the loss
    axis: int | None = None
    unread: tuple[int, ...] = ()  # the places along that axis that no slice takes
    repeated: SiteId | None = None  # reads an argument like it once more for each that is unused
    last_read: SiteId | None = None  # the last call that took it, or what came of it
    receiver: SiteId | None = None  # the first call of the innermost module that it was given to
    next_call: SiteId | None = None  # the one after that
    picked: SiteId | None = None  # the first slice


class Slope(Data):
    """One gradient that a custom Function returned, against that of its own forward."""

    NO_GRADIENT: ClassVar[str] = "no gradient reached it"

    name: str
    defined: SiteId  # the `backward`
    applied: SiteId | None
    argument: int = 0  # among its tensors
    problem: str = ""  # why they could not be compared
    epsilon: float = 0.0  # of the coarsest dtype that it worked in
    count: int = 0  # of the elements that were compared, where the forward has a slope
    error: float = 0.0  # over those, as a share of the true gradient's norm
    bias: float = 0.0  # the largest that inputs of about one value have in common
    steps: bool = False  # the forward rounds, or has no slope at all
    identity: bool = False  # it gives back its argument's values
    passes_on: bool = False  # the backward returned just what it was given


class Replay(Data):
    """The experiments on one pass."""

    NOT_RECORDED: ClassVar[str] = "no later traced step had one like it"
    OWN_FAULT: ClassVar[str] = "the replay met a fault of its own"

    step: int
    site: SiteId | None  # of the backward pass
    problem: str = ""  # why it could not be replayed
    rounding: float = 0.0  # an effect up to this may be no more than that
    woken: int = 0  # weights that were all zero, and were given small values for the experiments
    held: tuple[str, ...] = ()  # what was kept as in the real pass, such as batch norm
    unnamed_unused: bool = False  # a tensor inside an argument, as in a dict, reaches no loss
    functions: tuple[str, ...] = ()  # the user's custom Functions in it
    samples: list[Samples] = []
    positions: list[Positions] = []
    padding: list[Padding] = []
    inputs: list[InputUse] = []
    slopes: list[Slope] = []
