from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.plots import GRAY, Palette
from mountaincar_ppo.reports.versions import Version


def test_palette_gives_best_variants_distinct_colors(create_ranking):
    groups = create_ranking({index / 100: [index] for index in range(14)}).groups
    colors = list(map(Palette(groups).get_color, groups))
    assert len(set(colors[:12]) - {GRAY}) == 12
    assert colors[12:] == [GRAY] * 2


def test_palette_distinguishes_more_algorithms_than_line_styles(monkeypatch):
    monkeypatch.setattr(SeedGroup, "algo", property(lambda group: group.version.training))
    groups = [
        SeedGroup(variant, (), version=Version(training=algo))
        for variant in ("default", "tuned")
        for algo in ("ppo", "sac", "td3", "a2c", "tqc")
    ]
    palette = Palette(groups)
    styles = {(palette.get_color(group), palette.get_line_style(group)) for group in groups}
    assert len(styles) == 10
