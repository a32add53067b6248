from html import escape

from mountaincar_ppo import conclude
from mountaincar_ppo.reports.html_report import Report, Table
from tests.helpers import copy_run_with_overrides

MARKUP = "<script>alert(1)</script>"


def test_notebook_html_escapes_every_field():
    table = Table(MARKUP, [MARKUP], [[MARKUP]], MARKUP, 1, MARKUP, {(0, 0)}, {MARKUP: MARKUP})
    report = Report(MARKUP, [MARKUP], [table], {"name": (MARKUP, b"")}, appendix=[table])
    html = report._repr_html_()
    assert html.count(escape(MARKUP)) == 2 + 7 + 2 + 7
    assert "<script" not in html
    assert "body" not in html  # Neither the element nor its style may affect the notebook.


def test_summary_html_has_table_and_learning_curves(trained_runs, tmp_path):
    path = copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "run", 12.5, preset=MARKUP)
    html = conclude([path])._repr_html_()
    assert f"<td>In-house PPO, {escape(MARKUP)}" in html
    assert ">12.50 ± " in html
    assert html.count("data:image/png") == 1
    assert "<script" not in html

    (path / "summary.json").unlink()
    assert "Finished runs: 0 of 1." in conclude([path])._repr_html_()
