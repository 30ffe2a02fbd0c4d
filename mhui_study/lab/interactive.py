"""A figure that redraws when its controls change, quickly enough for a slider."""

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO

import ipywidgets as widgets
import numpy as np
from IPython.display import HTML, DisplayHandle, display
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from mhui_study.reporting.plots.style import create_figure

# A reopened notebook has no kernel state. JupyterLab then replaces the controls by an error
# message without child elements, which this rule hides.
HIDE_STALE_CONTROLS = (
    "<style>.jp-OutputArea-output.jupyter-widgets:not(:has(*)) { display: none; }</style>"
)

create_screen_figure = partial(create_figure, font_size=10, dpi=110)


class Blitter:
    """Caches the rendered axes, ticks and labels of `figure`, which dominate its drawing time."""

    def __init__(self, figure: Figure) -> None:
        self.canvas = FigureCanvasAgg(figure)
        self.canvas.draw()  # type: ignore[no-untyped-call]
        self.background = self.canvas.copy_from_bbox(figure.bbox)  # type: ignore[no-untyped-call]
        self.static_artists = {axes: set(axes.get_children()) for axes in figure.axes}
        for axes in figure.axes:
            axes.set_autoscale_on(False)

    def render_frame(self) -> bytes:
        """Return a PNG with the artists added since the last frame, and remove those artists."""
        self.canvas.restore_region(self.background)  # type: ignore[no-untyped-call]
        for axes, static_artists in self.static_artists.items():
            added = [artist for artist in axes.get_children() if artist not in static_artists]
            for artist in sorted(added, key=lambda artist: artist.zorder):
                if isinstance(artist, Text):
                    artist.set_parse_math(False)
                axes.draw_artist(artist)
                artist.remove()
            axes.containers.clear()
        image = Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]
        image.save(png := BytesIO(), "png", compress_level=1)
        return png.getvalue()


class InteractiveFigure:
    """Displays `controls`, and the PNG that `render` returns for their values as keywords.

    The PNG is an ordinary output, not a widget, so a saved notebook keeps it. `rows` arranges the
    controls, and `description` is the output's plain text.
    """

    def __init__(
        self,
        description: str,
        render: Callable[..., bytes],
        controls: dict[str, widgets.ValueWidget],
        rows: Sequence[widgets.Widget] | None = None,
    ) -> None:
        self.description, self.render, self.controls = description, render, controls
        self.png, self.error_message = self._render_frame(), ""
        self.control_panel = widgets.VBox(rows or [create_row(*controls.values())])
        self._display_handle = DisplayHandle()
        self._is_displayed = False
        for control in controls.values():
            control.observe(self._update_output, "value")

    def _render_frame(self) -> bytes:
        return self.render(**{name: control.value for name, control in self.controls.items()})

    def _update_output(self, _change: object) -> None:
        # JupyterLab would only log the error, and keep an image that contradicts the controls.
        try:
            self.png, self.error_message = self._render_frame(), ""
        except Exception as error:
            self.error_message = f"{type(error).__name__}: {error}"
            raise
        finally:
            if self._is_displayed:
                self._display_handle.update(self._get_mime_bundle(), raw=True)

    def _get_mime_bundle(self) -> dict[str, str | bytes]:
        if self.error_message:
            return {"text/plain": self.error_message}
        return {"text/plain": self.description, "image/png": self.png}

    def _ipython_display_(self) -> None:
        display(self.control_panel)
        self._display_handle.display(self._get_mime_bundle(), raw=True)
        display(HTML(HIDE_STALE_CONTROLS))
        self._is_displayed = True


def create_label(text: str) -> widgets.Label:
    """Return a label that shows `text` literally, as neither HTML nor math."""
    return widgets.Label(text, layout={"height": "auto"}).add_class("mathjax_ignore")


def create_row(*controls: widgets.Widget) -> widgets.Box:
    """Return a box that lays out `controls` in a wrapping row."""
    for control in controls:
        control.style.description_width = "initial"
        control.layout.margin = "2px 20px 2px 2px"
    return widgets.Box(controls, layout={"flex_flow": "row wrap"})
