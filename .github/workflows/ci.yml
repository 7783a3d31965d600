name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, docs, main, lowest, oldest_postgres, newest_postgres, python_3_14, upgrade, slow]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
            3.13
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # As root, which the tests of network namespaces and of other users need.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run ${{ matrix.stage }}
