"""The multi-head architecture: Eq. 2 of the paper, yₙ = gₙ(fₙ(… f₁(x)))."""

from collections.abc import Sequence
from html import escape

import torch
from torch import Tensor, nn

from mhui_core.models.adapter import compute_logits, reject_quantized
from mhui_core.models.layouts import FeatureLayout, get_layer, get_network, infer_layouts
from mhui_core.models.taps import read_pooled_features
from mhui_core.registry import DEFAULT_POOL_SIZE, MAX_HIDDEN_UNITS
from mhui_core.utils.hardware import get_model_device


class MultiHead(nn.Module):
    """A classifier with an additional small classifier, a head, on each layer in `taps`.

    `taps` are names from `backbone.named_modules()`, shallowest first. A tapped feature map is
    average-pooled to `pool_size` squared (one size, or one per tap), and tokens are averaged.
    Each head has `hidden_layers` layers of `hidden_units`, and takes its input size from the
    first batch. `train_heads` trains the heads.
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        taps: Sequence[str],
        *,
        pool_size: int | Sequence[int] = DEFAULT_POOL_SIZE,
        hidden_units: int = 128,
        hidden_layers: int = 1,
    ) -> None:
        super().__init__()
        if isinstance(taps, str) or not taps or len(set(taps)) < len(taps) or "" in taps:
            raise ValueError(f"taps must be a list of distinct layer names, not {taps!r}")
        if isinstance(get_network(backbone), torch.jit.ScriptModule):
            raise TypeError("the layers of a scripted model cannot be tapped; pass the nn.Module")
        reject_quantized(backbone)
        for tap in taps:
            get_layer(backbone, tap)
        pool_sizes = [pool_size] * len(taps) if isinstance(pool_size, int) else pool_size
        if len(pool_sizes) != len(taps) or min(pool_sizes) < 1:
            raise ValueError(f"{len(taps)} taps need as many positive pool sizes, not {pool_size}")
        if not 1 <= hidden_units <= MAX_HIDDEN_UNITS:
            raise ValueError(f"hidden_units must be 1 to {MAX_HIDDEN_UNITS}, not {hidden_units}")
        if hidden_layers < 0:
            raise ValueError(f"hidden_layers must be at least 0, not {hidden_layers}")

        self.backbone = backbone
        self.num_classes = num_classes
        self.taps = dict(zip(taps, pool_sizes, strict=True))
        self.layouts: dict[str, FeatureLayout] = {}
        self.hidden_sizes = [hidden_units] * hidden_layers
        self.training = backbone.training
        self.reset_heads()

    @property
    def num_heads(self) -> int:
        """The number of taps, plus one for the final classifier."""
        return len(self.taps) + 1

    def forward(self, images: Tensor) -> Tensor:
        """Return the backbone's logits, (batch, classes)."""
        return compute_logits(self.backbone, images)

    def head_logits(self, images: Tensor) -> Tensor:
        """Return Eq. 2's logits, (batch, heads, classes), with the final classifier last."""
        features, logits = self.features(images)
        return torch.cat([self.apply_heads(features), logits[:, None]], dim=1)

    def features(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each head's input, (batch, features), and the final logits, from one pass."""
        if not self.layouts:
            self.layouts.update(infer_layouts(self.backbone, self.taps, images.shape[1:]))
        features, logits = read_pooled_features(self.backbone, images, self.layouts, self.taps)
        if logits.shape[1:] != (self.num_classes,):
            raise ValueError(
                f"num_classes is {self.num_classes}, "
                f"but the backbone's output has shape {tuple(logits.shape)}"
            )
        return features, logits

    def apply_heads(self, features: Sequence[Tensor]) -> Tensor:
        """Return the logits, (batch, taps, classes), for the features from `features`."""
        dtype = next(self.heads.parameters()).dtype
        pairs = zip(self.heads, features, strict=True)
        return torch.stack([head(inputs.to(dtype)) for head, inputs in pairs], dim=1)

    def reset_heads(self) -> None:
        """Replace the heads with untrained float32 ones, on the backbone's device."""
        heads = nn.ModuleList(self._build_head() for _ in self.taps)
        self.heads = heads.to(get_model_device(self.backbone))

    def _build_head(self) -> nn.Sequential:
        head = nn.Sequential()
        for size in self.hidden_sizes:
            head.extend([nn.LazyLinear(size), nn.ReLU()])
        return head.append(nn.LazyLinear(self.num_classes))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Display a row per head in notebooks, in place of hundreds of layers."""
        weight_count = sum(weight.numel() for weight in self.backbone.parameters())
        summary = f"MultiHead: {self.num_heads} heads, {self.num_classes} classes"
        summary += f", {weight_count:,} weights in the backbone"
        units = " → ".join(map(str, [*self.hidden_sizes, self.num_classes]))
        rows = [("Head", "Tap", "Pool size", "Units")]
        for number, (tap, size) in enumerate(self.taps.items(), 1):
            rows.append((str(number), escape(tap), f"{size}×{size}", units))
        rows.append((str(self.num_heads), "the final classifier", "", ""))
        header, *body = ("".join(f"<td>{text}</td>" for text in row) for row in rows)
        table = f"<thead><tr>{header}</tr></thead>" + "".join(f"<tr>{row}</tr>" for row in body)
        return {"text/plain": summary, "text/html": f"<p>{summary}</p><table>{table}</table>"}
