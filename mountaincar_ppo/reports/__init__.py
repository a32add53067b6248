"""Statistics, diagnostics, tables, plots and the HTML report for finished runs."""
