"""Heatmaps over a 2D state space, as PNG. They use Pillow, because Matplotlib is too slow."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mountaincar_ppo.envs.mountain_car import StateGrid
from mountaincar_ppo.numerics.arrays import Array

RESOLUTION = 24  # grid cells per axis, between which the image is interpolated
# In pixels. TensorBoard would shrink a taller image by dropping rows, such as a minus sign's.
IMAGE_SIZE = 334, 208
LEFT, TOP, WIDTH, HEIGHT = 40, 20, 240, 164  # of the plot area
COLORBAR_LEFT, COLORBAR_WIDTH = 288, 10
# Palette indices: the colormap, then a gray ramp, which antialiases the text.
N_COLORS, BLACK, WHITE = 64, 128, 255


class HeatmapStyle(NamedTuple):
    """The title and the colors of a heatmap."""

    title: str
    colors: tuple[tuple[int, int, int], ...]  # evenly spaced RGB stops, lowest value first
    line_color: int  # a palette index


ACTION_STYLE = HeatmapStyle(
    "Deterministic action, and one episode", ((59, 76, 192), (221, 221, 221), (180, 4, 38)), BLACK
)
VALUE_STYLE = HeatmapStyle(
    "Value estimate, and one episode", ((68, 1, 84), (33, 145, 140), (253, 231, 37)), WHITE
)


@cache
def get_cell_centers(grid: StateGrid) -> Array:
    """Return the state at the center of each cell, row by row from the top left."""
    left, right, bottom, top = grid.extent
    fractions = (np.arange(RESOLUTION) + 0.5) / RESOLUTION
    xs, ys = np.meshgrid(left + fractions * (right - left), top + fractions * (bottom - top))
    return np.column_stack([xs.ravel(), ys.ravel()]).astype(np.float32)


def draw_heatmap(
    values: Array,
    limits: tuple[float, float],
    trajectory: Array,
    grid: StateGrid,
    style: HeatmapStyle,
) -> bytes:
    """Draw a heatmap with a trajectory over it.

    :param values: One value for each state of `get_cell_centers`.
    :param limits: The values at the bottom and the top of the color bar.
    :param trajectory: The states of one episode, one per row.
    :param grid: The axes.
    :param style: The title and the colors.
    :return: The PNG image.
    """
    low, high = limits
    fractions = (values.reshape(RESOLUTION, RESOLUTION) - low) / (high - low or 1)
    cells = Image.fromarray(np.rint(fractions.clip(0, 1) * (N_COLORS - 1)).astype(np.uint8))
    plot = cells.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)

    left, right, bottom, top = grid.extent
    points = (trajectory - (left, top)) / (right - left, bottom - top) * (WIDTH, HEIGHT)
    goal_x = round((grid.goal - left) / (right - left) * WIDTH)
    draw = ImageDraw.Draw(plot)
    draw.point([(goal_x, y) for y in range(0, HEIGHT, 3)], BLACK)
    pixels = np.rint(points).astype(int)
    has_moved = np.diff(pixels, axis=0).any(axis=1)  # Drawing takes time for every point.
    vertices = np.concatenate([pixels[:1], pixels[1:][has_moved], pixels[-1:]])
    draw.line(vertices.ravel().tolist(), style.line_color, width=2)
    draw.circle(points[0].tolist(), 3, style.line_color)

    image = _draw_axes(grid, style.title).copy()
    image.paste(plot, (LEFT, TOP))
    label_x = COLORBAR_LEFT + COLORBAR_WIDTH + 3
    _draw_text(image, label_x, TOP, f"{high:.3g}", "lt")
    _draw_text(image, label_x, TOP + HEIGHT, f"{low:.3g}", "lb")
    image.putpalette(_create_palette(style))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@cache
def _draw_axes(grid: StateGrid, title: str) -> Image.Image:
    """Draw the title, the axis labels and the color bar, which every step shares."""
    left, right, bottom, top = grid.extent
    y_label = Image.new("L", (HEIGHT, LEFT), WHITE)
    _draw_text(y_label, HEIGHT // 2, LEFT - 10, grid.labels[1], "ms")
    image = Image.new("L", IMAGE_SIZE, WHITE)
    image.paste(y_label.transpose(Image.Transpose.ROTATE_90), (0, TOP))
    _draw_text(image, LEFT + WIDTH // 2, TOP - 7, title, "ms")
    _draw_text(image, LEFT + WIDTH // 2, TOP + HEIGHT + 8, grid.labels[0], "mt")
    _draw_text(image, LEFT, TOP + HEIGHT + 4, f"{left:g}", "lt")
    _draw_text(image, LEFT + WIDTH, TOP + HEIGHT + 4, f"{right:g}", "rt")
    _draw_text(image, LEFT - 3, TOP, f"{top:g}", "rt")
    _draw_text(image, LEFT - 3, TOP + HEIGHT, f"{bottom:g}", "rb")
    ramp = np.linspace(N_COLORS - 1, 0, HEIGHT).astype(np.uint8)
    image.paste(Image.fromarray(np.tile(ramp[:, None], COLORBAR_WIDTH)), (COLORBAR_LEFT, TOP))
    return image


def _draw_text(image: Image.Image, x: int, y: int, text: str, anchor: str) -> None:
    ImageDraw.Draw(image).text((x, y), text, BLACK, _load_font(), anchor)


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)


@cache
def _create_palette(style: HeatmapStyle) -> bytes:
    stops = np.linspace(0, N_COLORS - 1, len(style.colors))
    palette = np.zeros((WHITE + 1, 3), np.uint8)
    for channel, intensities in enumerate(zip(*style.colors, strict=True)):
        palette[:N_COLORS, channel] = np.interp(np.arange(N_COLORS), stops, intensities)
    palette[BLACK:] = np.linspace(0, 255, WHITE + 1 - BLACK)[:, None]
    return palette.tobytes()
