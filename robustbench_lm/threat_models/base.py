"""What a registered threat is."""

from typing import ClassVar

from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.errors import InputError
from robustbench_lm.threat_models.space import Space


class ThreatModel:
    """A kind of change to an input, of which a level says how much is allowed.

    A claim names one change, such as an angle. A threat proposes claims, through `claims`, `attack` or both. The
    referee builds each input with `apply`, makes it valid and classifies it. If the answer is wrong, the example is
    broken at every level from the claim's `size` on.
    """

    #: For the report: its name, how a level is written, and what a level is.
    title: ClassVar[str] = ""
    level_format: ClassVar[str] = "level {}"
    unit: ClassVar[str] = "level"
    #: Whether `claims` lists every change that a level allows, so that the figure is exact.
    exhaustive: ClassVar[bool] = False
    #: Whether `attack` finds the worst case of a linear model even without gradients.
    exact_if_linear = False
    #: Whether to give the accuracy under the last of a level's `claims` alone too, as `corrupted_accuracy`.
    scored_alone: ClassVar[bool] = False
    #: The threats of which it is the mean. It then has no claims of its own.
    members: ClassVar[tuple[str, ...]] = ()
    #: The inputs. It is set before any method is called.
    space: Space

    def check(self, level: float) -> None:
        """Raise `InputError` if the level, which is finite and not negative, or the inputs do not suit the threat."""

    def claims(self, level: float) -> Tensor | None:
        """The claims [C, ...] that are tried on every example."""
        return None

    def attack(self, model: Target, x: Tensor, y: Tensor, level: float) -> Tensor | None:
        """Search for one claim [N, ...] for each example."""
        return None

    def apply(self, x: Tensor, claim: Tensor) -> Tensor:
        """The inputs that one claim for each example stands for. By default a claim is that input."""
        return claim

    def size(self, x: Tensor, claim: Tensor) -> Tensor:
        """The least level [N] that allows each claim. By default, its largest absolute value."""
        return claim.reshape(len(x), -1).abs().amax(1)

    @property
    def searches(self) -> bool:
        """Whether it has an attack, whose strength may depend on the model's gradients."""
        return type(self).attack is not ThreatModel.attack


class ImageThreat(ThreatModel):
    """A threat that is defined on images [N, C, H, W] in [0, 1], whatever the inputs' layout and range."""

    def check(self, level: float) -> None:
        require_images(self.space)

    def apply(self, x: Tensor, claim: Tensor) -> Tensor:
        space = self.space
        if space.bounds == (0, 1) and not space.constraints:
            return space.as_given(self.change(space.channels_first(x), claim))
        black, white = space.black_and_white(x)
        images = space.channels_first((x - black) / (white - black).clamp_min(1e-30))
        return black + (white - black) * space.as_given(self.change(images, claim))

    def change(self, images: Tensor, claim: Tensor) -> Tensor:
        raise NotImplementedError


def require_images(space: Space) -> None:
    if not space.has_images:
        found = "the rows of a table, or flat arrays" if len(space.shape) == 1 else f"of shape {space.shape}"
        raise InputError(f"it needs images, and these inputs are {found}")


def require_whole(level: float, least: int, most: int, what: str) -> None:
    if level % 1 or not least <= level <= most:
        raise InputError(f"its level is {what}, a whole number from {least} to {most:,}, not {level:g}")
