# The hooks use the tools that `make setup` installs, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
