"""Statistical tests of the article's claims."""
