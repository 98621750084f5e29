# The quick checks of .ci/run, with the tools that `scripts/setup.sh test` puts in .venv.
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
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(c|cpp|cuh|h)$
      - id: lint-imports
        name: imports point down
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^src/.*\.py$
        pass_filenames: false
