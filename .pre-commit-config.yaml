# The hooks run the locked tools from the Makefile's virtual environment ($VENV, by default .venv).
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: sh -c '"${VENV:-.venv}/bin/ruff" check --fix --force-exclude "$@"' --
        language: unsupported
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: sh -c '"${VENV:-.venv}/bin/ruff" format --force-exclude "$@"' --
        language: unsupported
        types_or: [python, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: sh -c '"${VENV:-.venv}/bin/mypy"'
        language: unsupported
        types_or: [python, toml]
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: sh -c '"${VENV:-.venv}/bin/lint-imports"'
        language: unsupported
        types_or: [python, toml]
        pass_filenames: false
