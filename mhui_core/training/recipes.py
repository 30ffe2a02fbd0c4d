"""Training hyperparameters."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

FINAL_RATE = 1e-6


class Settings(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Recipe(Settings):
    """Hyperparameters of a training run. The defaults are the paper's for a backbone."""

    epochs: PositiveInt = 100
    images_per_epoch: int | None = Field(default=None, ge=2)
    """Limits an epoch to this many images, which are sampled again in every epoch."""
    batch_size: int = Field(default=256, ge=2)
    augmentation: bool = True
    """Random crops and flips. For heads, they cost a forward pass of the backbone per step."""
    optimizer: Literal["adam", "adamw"] = "adam"
    learning_rate: PositiveFloat = 7.5e-4
    weight_decay: NonNegativeFloat = 5e-4
    schedule: Literal["one_cycle", "smooth_one_cycle", "constant"] = "one_cycle"
    cycle_fraction: float = Field(default=0.7, gt=0, le=1)
    reduced_precision: bool = True
    compile: bool = False
    cuda_graph: bool = False
    """On CUDA, replay each epoch's steps from a graph. The loss must not read tensor values
    on the host or depend on Python state that changes within an epoch."""

    def compute_learning_rate(self, epoch: float) -> float:
        """Return the learning rate at `epoch`, which is fractional within an epoch.

        The cycle rises linearly from a tenth of `learning_rate` to its peak and back, then decays
        to `FINAL_RATE`. `one_cycle` updates the rate per epoch, and `smooth_one_cycle` per step.
        """
        peak, base = self.learning_rate, self.learning_rate / 10
        if self.schedule == "constant":
            return peak
        if self.schedule == "one_cycle":
            epoch = int(epoch)
        cycle = self.cycle_fraction * self.epochs
        if epoch < cycle:
            return peak - (peak - base) * abs(2 * epoch / cycle - 1)
        return base - (base - FINAL_RATE) * (epoch - cycle) / (self.epochs - cycle)


class HeadRecipe(Recipe):
    """The same fields, with the paper's recipe for the heads as their defaults."""

    epochs: PositiveInt = 50
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["one_cycle", "smooth_one_cycle", "constant"] = "constant"
    augmentation: bool = False
