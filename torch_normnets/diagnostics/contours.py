"""Pictures of two-dimensional norms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from torch import Tensor, nn

NormLike = Callable[[Tensor], Tensor]

LEVELS = (0.5, 1.0, 1.5)
_COLOURS = ("#009E73", "#D55E00", "#CC79A7")
_RESOLUTION = 161


@dataclass(frozen=True)
class ContourRow:
    """One row of the figure: the models, and if known the true norm and the training points."""

    models: Mapping[str, NormLike]
    true_norm: NormLike | None = None
    points: Tensor | None = None
    title: str = ""


def contour_figure(rows: ContourRow | Sequence[ContourRow]) -> Figure:
    """Draw each row's target, then one panel for each model, with one colour bar for all.

    A panel shows the model's values as a heat map, its contours at 0.5, 1 and 1.5 in black, and
    the true ones in colour. pyplot is not involved, so no window opens and nothing needs closing.

    Example:
        >>> from torch_normnets import DeepNorm
        >>> figure = contour_figure(ContourRow({"Deep": DeepNorm(2)}, lambda x: x.abs().sum(-1)))
        >>> [axes.get_title() for axes in figure.axes[:2]]
        ['Target', 'Deep']
    """
    rows = [rows] if isinstance(rows, ContourRow) else rows
    panels = [
        [*([("Target", row.true_norm)] if row.true_norm else []), *row.models.items()]
        for row in rows
    ]
    if not (rows and all(panels)):
        raise ValueError("Each ContourRow needs a model or a true norm to draw.")
    columns = max(map(len, panels))
    figure = Figure(figsize=(2.3 * columns + 1, 2.35 * len(rows) + 0.75), layout="compressed")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for row, named, line in zip(rows, panels, grid, strict=True):
        reach = _reach(named[0][1])
        ticks = torch.linspace(-reach, reach, _RESOLUTION, dtype=torch.float64)
        plane = torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), -1)
        truth = _values(row.true_norm, plane) if row.true_norm else None
        for column, ((name, model), axes) in enumerate(zip(named, line, strict=False)):
            is_target = column == 0 and truth is not None
            image = _panel(axes, ticks, _values(model, plane), truth, is_target)
            if name not in (above.get_title() for above in grid[:, column]):
                axes.set_title(name, fontsize=10, parse_math=False)
            axes.locator_params(nbins=5)
            axes.tick_params(labelsize=7, labelleft=column == 0, length=2)
            if column == 0 and row.points is not None:
                xs, ys = row.points.T.tolist()
                axes.scatter(xs, ys, s=4, c="black", linewidths=0)
        line[0].set_ylabel(row.title, parse_math=False)
        for unused in line[len(named) :]:
            unused.set_axis_off()
    figure.colorbar(
        image, ax=grid, label="norm", extend="max", aspect=15 * len(rows) ** 0.8, pad=0.01
    )
    if any(row.true_norm for row in rows):
        keys = [Line2D([], [], color=colour, linewidth=2.5) for colour in _COLOURS]
        labels = [*(f"true {level}" for level in LEVELS), "predicted"]
        keys.append(Line2D([], [], color="black", linewidth=0.8))
        figure.legend(keys, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _panel(
    axes: Axes, ticks: Tensor, values: Tensor, truth: Tensor | None, is_target: bool
) -> AxesImage:
    extent = (float(ticks[0]), float(ticks[-1])) * 2
    grid, heights = (ticks.numpy(), ticks.numpy()), values.numpy()
    image = axes.imshow(heights, extent=extent, origin="lower", cmap="Blues", vmin=0, vmax=3)
    if truth is not None:
        axes.contour(*grid, truth.numpy(), LEVELS, colors=_COLOURS, linewidths=2.5)
    crossed = [level for level in LEVELS if values.min() < level < values.max()]
    if crossed and not is_target:
        lines = axes.contour(*grid, heights, crossed, colors="black", linewidths=0.8)
        axes.clabel(lines, fontsize=7, fmt="%.1f")
    return image


def _reach(norm: NormLike) -> float:
    """How far to look in order to see the outer contour, unless that is almost unbounded."""
    angles = torch.linspace(0, 2 * torch.pi, 720, dtype=torch.float64)
    circle = torch.stack([angles.cos(), angles.sin()], -1)
    values = _values(norm, circle)
    if not values.max() > 0:
        return 2.0
    return float(
        1.12 * LEVELS[-1] * (circle.abs().amax(-1) / values.clamp(min=values.max() / 20)).max()
    )


@torch.no_grad()
def _values(norm: NormLike, points: Tensor) -> Tensor:
    like = next(norm.parameters(), None) if isinstance(norm, nn.Module) else None
    flat = points.reshape(-1, 2).to(torch.get_default_dtype() if like is None else like)
    values = torch.cat([norm(chunk) for chunk in flat.split(2048)])
    return values.cpu().double().reshape(points.shape[:-1])
