"""`evaluate.py --gif`."""

from PIL import Image

from mountaincar_ppo import evaluate


def test_gif_has_one_panel_and_action_gauge_per_policy(trained_runs, tmp_path):
    evaluate(trained_runs["inhouse"], policy=lambda _: -1, episodes=1, gif=tmp_path / "two.gif")
    with Image.open(tmp_path / "two.gif") as gif:
        assert gif.size == (2 * 300 + 16, 200 + 44)
        frame = gif.convert("RGB")
    red, _, blue = frame.getpixel((220, 31))  # The left end of the first panel's gauge.
    assert blue > red + 100
    assert min(frame.getpixel((285, 31))) > 200
